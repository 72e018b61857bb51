"""What `import regionops` and a first call load."""

import pytest

import regionops


def test_compat_is_an_attribute_and_a_scan_loads_no_framework(fresh_process):
    script = """
        import inspect, sys
        import regionops

        regionops.compat.install()
        inspect.getmembers(regionops)
        print({"torch", "jax", "tensorflow", "keras", "numba", "triton"} & set(sys.modules))

        sys.modules["keras"] = None
        print(hasattr(regionops, "nothing"), hasattr(regionops, "keras"))
        try:
            regionops.keras
        except AttributeError as error:
            print(error)
    """
    assert fresh_process(script).splitlines() == [
        "set()",
        "False False",
        "regionops.keras needs keras, which is not installed",
    ]


@pytest.mark.keras
def test_the_modules_and_the_layers_are_attributes(monkeypatch):
    for name in "torch", "keras":
        monkeypatch.delitem(vars(regionops), name, raising=False)
        assert getattr(regionops, name).RoIAlign.__module__ == f"regionops.{name}"


def test_importing_loads_no_framework_and_no_compiler(fresh_process):
    script = "import sys, regionops; print({'torch', 'jax', 'tensorflow', 'numba', 'triton'} & set(sys.modules))"
    assert fresh_process(script) == "set()"


def test_a_cpu_call_in_pytorch_loads_no_triton_and_no_dynamo(fresh_process):
    script = """
        import sys, torch, regionops
        regionops.roi_align(torch.ones(1, 4, 8, 8, requires_grad=True), torch.zeros(1, 5), 2).sum().backward()
        print({'jax', 'tensorflow', 'triton', 'torch._dynamo'} & set(sys.modules))
    """
    assert fresh_process(script) == "set()"
