"""The subpackages that `import regionops` alone gives."""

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


def test_the_modules_and_the_layers_are_attributes(monkeypatch):
    for name in "torch", "keras":
        monkeypatch.delitem(vars(regionops), name, raising=False)
        assert getattr(regionops, name).RoIAlign.__module__ == f"regionops.{name}"
