"""What Triton needs to compile in a bundle, beyond the binaries and sources that PyInstaller's own hook collects."""

from importlib.metadata import packages_distributions

from PyInstaller.utils import hooks  # type: ignore[import-not-found, import-untyped, unused-ignore]

# It finds its backends through entry points, and their language extensions by listing a folder.
datas = [file for name in set(packages_distributions().get("triton", [])) for file in hooks.copy_metadata(name)]
hiddenimports = hooks.collect_submodules("triton.backends") + hooks.collect_submodules("triton.language.extra")
# Only Triton's launcher uses it, on tensors that the program must have imported it for.
excludedimports = ["torch"]
