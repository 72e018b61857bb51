"""The changes that let the Python around an extension run. They are made to the syntax tree, never to the file.

Each applies only to code of exactly the form that it describes, and none changes what that code is meant to compute.
"""

import ast
import copy
import re
from collections.abc import Iterator
from pathlib import Path

from regionops.compat._install.sources import digest, function_digest
from regionops.compat._install.table import (
    AUTOGRAD_FUNCTIONS,
    CPU_FALLBACKS,
    GRADIENTS,
    GRID_SAMPLE_ATTENTION,
    NEEDS_GRAD_TESTS,
    Extension,
)

_AUTOGRAD = "regionops.compat._autograd"


def edit(tree: ast.Module, extension: Extension, package: str, file: str) -> ast.Module | None:
    """The edited module, or `None` if it is not the extension's caller."""
    if not any(re.fullmatch(extension.symbols, name) for name in _names(tree)):
        return None
    loaders = _loaders(tree)
    if extension.operation:
        editor: _Editor = _TensorFlowEditor(extension, loaders, package, Path(file).parent)
    elif _imports(tree, extension, package) or any(_is_load(node, loaders) for node in ast.walk(tree)):
        editor = _TorchEditor(extension, loaders)
    else:
        return None  # it has the functions from somewhere else
    statements: list[ast.stmt] = []
    for statement in tree.body:
        edited = editor.visit(statement)
        statements += [ast.copy_location(each, statement) for each in editor.imports] + [edited]
        editor.imports = []
    tree.body = statements
    return ast.fix_missing_locations(tree)


def mend_version_tests(tree: ast.Module) -> ast.Module | None:
    """`float(torchvision.__version__[:3]) < 0.7` is meant to be false from 0.7 on. `None` if there is no such test."""
    tests = [node for node in ast.walk(tree) if isinstance(node, ast.If) and _misreads_version(node.test)]
    for node in tests:
        node.test = ast.copy_location(ast.Constant(False), node.test)
    return tree if tests else None


class _Editor(ast.NodeTransformer):
    def __init__(self, extension: Extension, loaders: set[str]) -> None:
        self.extension, self.loaders = extension, loaders
        self.imports: list[ast.stmt] = []
        """What must come before the statement at the top level that is being edited."""

    def refer_to(self, module: str, name: str) -> ast.expr:
        alias = f"__regionops_{name}__"
        self.imports.append(ast.ImportFrom(module, [ast.alias(name, alias)], 0))
        return ast.Name(alias, ast.Load())

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """A call that builds or loads the extension gives the stand-in, and is put off until a function is missing."""
        self.generic_visit(node)
        if not _is_load(node, self.loaders):
            return node
        later = ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)
        supply = self.refer_to("regionops.compat._install.loaders", "in_place_of")
        return ast.copy_location(ast.Call(supply, [ast.Constant(self.extension.stand_in), later], []), node)


class _TorchEditor(_Editor):
    def __init__(self, extension: Extension, loaders: set[str]) -> None:
        super().__init__(extension, loaders)
        self.originals: dict[str, tuple[str, bool]] = {}
        """For each unchanged autograd function, its stand-in and whether it has gained a `symbolic`."""
        self.grad_output: str | None = None
        self.attention: dict[str, str] = {}
        """For each known function that computes deformable attention with `grid_sample`, its replacement."""

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self.originals.pop(node.name, None)
        if [_last_name(base) for base in node.bases] != ["Function"]:
            return self.generic_visit(node)
        methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
        plain = copy.copy(node)
        plain.body = [each for each in node.body if each is not methods.get("symbolic")]
        stand_in = AUTOGRAD_FUNCTIONS.get(digest(plain))
        self.generic_visit(node)
        if stand_in:
            self.originals[node.name] = stand_in, "symbolic" in methods
        if "forward" in methods:
            decorators = methods["forward"].decorator_list
            if "__init__" in methods and not decorators:
                node.bases = [self.refer_to(_AUTOGRAD, "LegacyFunction")]
            elif "symbolic" in methods:
                decorators.append(self.refer_to(_AUTOGRAD, "untraced"))
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """An unchanged function's `apply` gives way to ours, which has second derivatives and `torch.func` too."""
        name = node.value.id if isinstance(node.value, ast.Name) else ""
        if node.attr != "apply" or name not in self.originals or not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        stand_in, has_symbolic = self.originals[name]
        ours = self.refer_to(*f"regionops.compat.{stand_in}".rsplit(".", 1))
        if has_symbolic:
            ours = ast.Call(self.refer_to(_AUTOGRAD, "unless_exporting"), [ours, node], [])
        return ast.copy_location(ours, node)

    def visit_If(self, node: ast.If) -> ast.AST:
        """A test for CUDA or float32 is passed if failing it would only raise, or take an original's known fallback.

        A fork's own CPU code is kept.
        """
        test = node.test
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            if _is_requirement(test.operand) and (_only_raises(node.body) or _is_known_fallback(node)):
                node.test = ast.copy_location(ast.Constant(False), test)
        elif _is_requirement(test) and _only_raises(node.orelse):
            node.test = ast.copy_location(ast.Constant(True), test)
        elif _asks_for_gpu(test):
            self.replace_grid_sample(node.orelse)
        elif self.grad_output and (argument := NEEDS_GRAD_TESTS.get(ast.unparse(test))) is not None:
            node.test = _at(test, ast.parse(f"ctx.needs_input_grad[{argument}]", mode="eval").body)
        return self.generic_visit(node)

    def replace_grid_sample(self, on_cpu: list[ast.stmt]) -> None:
        """Where the CPU bypasses the extension for a known function, it gets that function's replacement."""
        match on_cpu:
            case [ast.Assign(_, ast.Call(ast.Name(name), _, []) as call)] if name in self.attention:
                call.args = [call.func, ast.Constant(self.attention[name]), *call.args]
                call.func = self.refer_to("regionops.compat._attention.replacements", "steered")

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.copy_location(ast.Pass(), node) if _is_requirement(node.test) else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.attention.pop(node.name, None)
        if not node.decorator_list and (replacement := GRID_SAMPLE_ATTENTION.get(function_digest(node))):
            self.attention[node.name] = replacement
        outer, parameters = self.grad_output, node.args.args
        self.grad_output = parameters[1].arg if node.name == "backward" and len(parameters) > 1 else None
        self.generic_visit(node)
        self.grad_output = outer
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """In `backward`, `.cuda()` moves a tensor to where `grad_output` is."""
        if self.grad_output and isinstance(node.func, ast.Attribute) and node.func.attr == "cuda" and not node.args:
            device = ast.Attribute(ast.Name(self.grad_output, ast.Load()), "device", ast.Load())
            node.func.attr, node.args = "to", [device]
        return super().visit_Call(node)


class _TensorFlowEditor(_Editor):
    def __init__(self, extension: Extension, loaders: set[str], package: str, folder: Path) -> None:
        super().__init__(extension, loaders)
        self.package, self.folder = package, folder

    def visit_Import(self, node: ast.Import) -> ast.AST:
        """Python 2 looked beside the importer first."""
        ours = [each.name for each in node.names if re.fullmatch(self.extension.symbols, each.name)]
        if self.package and len(ours) == len(node.names) and all((self.folder / f"{n}.py").is_file() for n in ours):
            return ast.copy_location(ast.ImportFrom(None, node.names, 1), node)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """The stand-in has the original's shape function and gradient. A fork's gradient takes the place of that."""
        match node.decorator_list:
            case [ast.Call(registry, [ast.Constant(self.extension.operation)]) as decorator]:
                if _last_name(registry) in ("RegisterGradient", "RegisterShape"):
                    node.decorator_list = []
                if _last_name(registry) == "RegisterGradient" and digest(node) not in GRADIENTS:
                    decorator.func = self.refer_to("regionops.compat._registered_gradients", "register_gradient")
                    node.decorator_list = [decorator]
        return self.generic_visit(node)


def _at(place: ast.AST, expression: ast.expr) -> ast.expr:
    for node in ast.walk(expression):
        ast.copy_location(node, place)
    return expression


def _names(tree: ast.AST) -> Iterator[str]:
    return (each.name if isinstance(each, ast.alias) else _last_name(each) for each in ast.walk(tree))


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _imported(tree: ast.AST, package: str = "") -> Iterator[tuple[str, str]]:
    """All that is imported, by its full name and by the name that it is given."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            origin = []
            if isinstance(node, ast.ImportFrom):
                origin = [package.rsplit(".", node.level - 1)[0] if node.level else "", node.module or ""]
            for each in node.names:
                yield ".".join(filter(None, [*origin, each.name])), each.asname or each.name


def _imports(tree: ast.AST, extension: Extension, package: str) -> bool:
    names = [name for name, _ in _imported(tree, package)]
    modules = names + [name.rpartition(".")[0] for name in names if "." in name]
    return any(map(extension.is_named, [*modules, *_loaded_by_mmcv(tree)]))


def _loaded_by_mmcv(tree: ast.AST) -> Iterator[str]:
    """The modules that mmcv's `load_ext` is asked to import."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(function, [ast.Constant(str(name)), *_]) if _last_name(function) == "load_ext":
                yield f"mmcv.{name}"


def _loaders(tree: ast.AST) -> set[str]:
    """What the module calls `torch.utils.cpp_extension.load`."""
    module, names = "torch.utils.cpp_extension", {"torch.utils.cpp_extension.load"}
    for name, alias in _imported(tree):
        if name in (module, f"{module}.load"):
            names.add(f"{alias}.load" if name == module else alias)
    return names


def _is_load(node: ast.AST, loaders: set[str]) -> bool:
    return isinstance(node, ast.Call) and (
        _last_name(node.func) == "load_op_library" or ast.unparse(node.func) in loaders
    )


def _is_requirement(test: ast.expr) -> bool:
    """Whether this asks only that tensors be on a GPU or of float32."""
    match test:
        case ast.BoolOp(ast.And(), parts):
            return all(map(_is_requirement, parts))
        case ast.Attribute(_, "is_cuda") | ast.Compare(ast.Constant("FloatTensor"), [ast.In()]):
            return True
        case ast.Call(ast.Name("isinstance"), [_, ast.Attribute(ast.Attribute(_, "cuda"), "FloatTensor")]):
            return True
    return False


def _asks_for_gpu(test: ast.expr) -> bool:
    """Other accelerators may follow, as in mmcv."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
        test = test.values[0]
    pattern = r"((torch\.cuda\.is_available\(\)|IS_CUDA_AVAILABLE) and )?\w+\.is_cuda"
    return re.fullmatch(pattern, ast.unparse(test)) is not None


def _misreads_version(test: ast.expr) -> bool:
    return re.fullmatch(r"float\(torchvision\.__version__\[:3\]\) < 0\.\d", ast.unparse(test)) is not None


def _is_known_fallback(node: ast.If) -> bool:
    return bool(node.orelse) and digest([*node.body]) in CPU_FALLBACKS


def _only_raises(statements: list[ast.stmt]) -> bool:
    return len(statements) == 1 and isinstance(statements[0], ast.Raise)
