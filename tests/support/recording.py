"""Calls on meta tensors that record their GPU recipes, and launch nothing."""

from regionops.frameworks.torch import execution
from regionops.runtime import background
from regionops.runtime.cuda import compiler


def recording(look_at, capability=90):
    """What takes the place of `execution.execute`, and passes each recipe to `look_at`."""

    def execute(primitive, options, backend, tensors, specs):
        recipe = execution.record(primitive, options, tensors, specs, capability)
        look_at(recipe)
        return [execution.allocate(spec, "meta") for spec in recipe.outputs]

    return execute


def binaries():
    """The kernels that this process has compiled, by variant."""
    return {variant: each.binary for variant, each in compiler._compilations.items() if each.binary}


def compiled_names():
    """Of those kernels. All must be able to start early, where the GPU can do that.

    A kernel that holds tensor memory must not, which `test_launcher.py` checks.
    """
    for (*_, capability, _), binary in binaries().items():
        assert 100 <= capability < 120 or binary.has_pdl_wait == (capability >= 90), binary.name
    return sorted({binary.name for binary in binaries().values()})


def variants(launches, capability):
    return {compiler._variant(launch, capability) for launch in launches}


def variants_of(recipe):
    """The kernels that it would have compiled, with those of its alternatives."""
    return variants([launch for each in (recipe, *recipe.alternatives()) for launch in each.launches], 90)


def wait_for_background():
    background._jobs.join()
