"""Calls on meta tensors that record their GPU recipes, and launch nothing."""

from regionops.frameworks.torch import execution
from regionops.runtime.cuda import compiler, targets


def recording(look_at, capability=90):
    """What takes the place of `execution.execute`, and passes each recipe to `look_at`."""

    def execute(primitive, options, backend, tensors, specs):
        recipe = execution.record(primitive, options, tensors, specs, capability)
        look_at(recipe)
        return [execution.allocate(spec, "meta") for spec in recipe.allocations[: recipe.output_count]]

    return execute


def compiled_names():
    """Of the kernels that this process has compiled. All must be able to start early, where the GPU can do that.

    A kernel that holds tensor memory must not, which `test_launcher.py` checks.
    """
    for (*_, capability, _), binary in compiler._binaries.items():
        assert targets.has_tensor_memory(capability) or binary.has_pdl_wait == (capability >= 90), binary.name
    return sorted({binary.name for binary in compiler._binaries.values()})


def variants_of(recipe):
    """The kernels that it would have compiled, with those of its alternatives."""
    return {compiler._variant(launch, 90) for each in (recipe, *recipe.alternatives()) for launch in each.launches}
