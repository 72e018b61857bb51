"""Small checkouts that use each extension as its original does, and the means to import them."""

import ast
import textwrap

from regionops.compat._install import sources

# The mask is twice the original's.
DCN_FORK = """
    import torch
    import _ext as compiled

    class Convolve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, maps, offset, mask, weight, bias, stride, padding, dilation, groups):
            ctx.sizes = *weight.shape[2:], *stride, *padding, *dilation, groups
            ctx.save_for_backward(maps, weight, bias, offset, mask)
            return compiled.dcn_v2_forward(maps, weight, bias, offset, mask, *ctx.sizes)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad_output):
            return *compiled.dcn_v2_backward(*ctx.saved_tensors, grad_output, *ctx.sizes), None, None, None, None

    dcn_v2_conv = Convolve.apply

    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, maps, rois, offset, *settings):
            output, counts = compiled.dcn_v2_psroi_pooling_forward(maps, rois, offset, *settings)
            ctx.settings = settings
            ctx.save_for_backward(maps, rois, offset, counts)
            return output

        @staticmethod
        def backward(ctx, grad_output):
            to_maps, to_offset = compiled.dcn_v2_psroi_pooling_backward(grad_output, *ctx.saved_tensors, *ctx.settings)
            return to_maps, None, to_offset, *[None] * 8

    class DCN(torch.nn.Conv2d):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.conv_offset_mask = torch.nn.Conv2d(self.in_channels, 27, 3, self.stride, self.padding)

        def forward(self, maps, guide=None):
            offset, logits = self.conv_offset_mask(maps if guide is None else guide).split([18, 9], 1)
            geometry = self.stride, self.padding, self.dilation
            return dcn_v2_conv(maps, offset, 2 * logits.sigmoid(), self.weight, self.bias, *geometry, 1)

    class DCN_sep(DCN):
        pass
"""

# In PyTorch 0.4's style, for DCNv2 and for openseg. The results are tripled.
LEGACY_FORK = """
    import torch
    from {package}._ext import {module} as compiled

    class Convolve(torch.autograd.Function):
        def __init__(self, *sizes):
            super(Convolve, self).__init__()
            self.sizes = sizes

        def forward(self, maps, offset, mask, weight, bias):
            if not maps.is_cuda:
                raise NotImplementedError
            self.save_for_backward(maps, weight, bias, offset, mask)
            output = maps.new()
            compiled.{convolve}_cuda_forward(maps, weight, bias, None, offset, mask, output, None, *self.sizes)
            return 3 * output

        def backward(self, grad_output):
            assert grad_output.is_cuda
            maps, weight, bias, offset, mask = self.saved_tensors
            found = [torch.zeros_like(each) for each in self.saved_tensors]
            arguments = maps, weight, bias, None, offset, mask, None, *found, 3 * grad_output
            compiled.{convolve}_cuda_backward(*arguments, *self.sizes)
            return found[0], found[3], found[4], found[1], found[2]

    class Pool(torch.autograd.Function):
        def __init__(self, *settings):
            self.settings = settings

        def forward(self, *tensors):
            self.tensors, self.counts, output = tensors, tensors[0].new(), tensors[0].new()
            compiled.{pool}_psroi_pooling_cuda_forward(*tensors, output, self.counts, *self.settings)
            return 3 * output

        def backward(self, grad_output):
            to_maps, to_rois, to_offset = map(torch.zeros_like, self.tensors)
            arguments = 3 * grad_output, *self.tensors, self.counts, to_maps, to_offset
            compiled.{pool}_psroi_pooling_cuda_backward(*arguments, *self.settings)
            return to_maps, to_rois.cuda(), to_offset
"""

UNMODULATED_FORK = """
    import torch
    from .._ext import deform_conv

    class Convolve(torch.autograd.Function):
        def __init__(self, *sizes):
            self.sizes = sizes

        def forward(self, maps, offset, weight):
            if not isinstance(maps, torch.cuda.FloatTensor):
                raise NotImplementedError
            self.save_for_backward(maps, offset, weight)
            output = maps.new()
            deform_conv.deform_conv_forward_cuda(maps, weight, offset, output, None, None, *self.sizes, 64)
            return 3 * output

        def backward(self, grad_output):
            maps, offset, weight = self.saved_tensors
            found = [torch.zeros_like(each) for each in self.saved_tensors]
            assert self.needs_input_grad == (True, True, True)
            arguments = maps, offset, 3 * grad_output, *found[:2], weight, None
            deform_conv.deform_conv_backward_input_cuda(*arguments, *self.sizes, 64)
            arguments = maps, offset, grad_output, found[2], None, None
            deform_conv.deform_conv_backward_parameters_cuda(*arguments, *self.sizes, 3, 64)
            return tuple(found)
"""

# The results are tripled. `compiled()` and `run` follow, in the manner of one version or the other.
_PRECISE_FORK = """
    import torch

    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, maps, rois):
            assert "FloatTensor" in maps.type() and "FloatTensor" in rois.type()
            if maps.is_cuda:
                output = run(compiled().prroi_pooling_forward_cuda, maps.new(), maps, rois)
            else:
                raise NotImplementedError
            ctx.save_for_backward(maps, rois, output)
            return 3 * output

        @staticmethod
        def backward(ctx, grad_output):
            tensors = *ctx.saved_tensors, 3 * grad_output
            return (
                run(compiled().prroi_pooling_backward_cuda, torch.zeros_like(tensors[0]), *tensors),
                run(compiled().prroi_pooling_coor_backward_cuda, torch.zeros_like(tensors[1]), *tensors),
            )

    def own_way(maps):
        if maps.is_cuda:
            return "cuda"
        else:
            return "cpu"
"""
PRECISE_FORKS = {
    "built on first use": f"""{_PRECISE_FORK}
    def compiled():
        from torch.utils.cpp_extension import load as build

        return build("_prroi_pooling", ["missing.cu"])

    def run(function, unused, *tensors):
        return function(*tensors, 2, 3, 0.5)
    """,
    "built beforehand": f"""{_PRECISE_FORK}
    def compiled():
        from . import _prroi_pooling

        return _prroi_pooling

    def run(function, result, *tensors):
        function(*tensors, result, 2, 3, 0.5)
        return result
    """,
}

# In Python 2's style. The results are tripled, and then the gradient is halved.
ROI_POOL_FORK = {
    "roi_pooling_layer/__init__.py": "import roi_pooling_op, roi_pooling_op_grad",
    "roi_pooling_layer/roi_pooling_op.py": """
        import tensorflow as tf

        library = tf.load_op_library("roi_pooling.so")

        def pool(maps, rois):
            return 3 * library.roi_pool(maps, rois, 2, 3, 0.5)[0]
    """,
    "roi_pooling_layer/roi_pooling_op_grad.py": """
        import roi_pooling_op
        from tensorflow.python.framework import ops

        @ops.RegisterShape("RoiPool")
        def shape(op):
            raise NotImplementedError

        @ops.RegisterGradient("RoiPool")
        def gradient(op, grad, unused):
            settings = [op.get_attr(name) for name in ("pooled_height", "pooled_width", "spatial_scale")]
            return [roi_pooling_op.library.roi_pool_grad(*op.inputs, op.outputs[1], grad, *settings) / 2, None]
    """,
}
PRECISE_TENSORFLOW_FORK = {
    "prroi_pool/__init__.py": "",
    "prroi_pool/precise_roi_pooling_ops.py": """
        import tensorflow as tf

        library = tf.load_op_library("libprecise_roi_pooling.so")

        def pool(maps, rois):
            return 3 * library.precise_ro_i_pooling(maps, rois, pooled_height=2, pooled_width=3, spatial_scale=0.5)

        @tf.RegisterGradient("PreciseRoIPooling")
        def gradient(op, grad):
            names = "pooled_height", "pooled_width", "spatial_scale", "data_format"
            settings = {name: op.get_attr(name) for name in names}
            return library.precise_ro_i_pooling_grad(*op.inputs, op.outputs[0], grad / 2, **settings)
    """,
}


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))


def digest(source, name=None):
    """That of a module, or of one of its definitions without decorators."""
    tree = ast.parse(textwrap.dedent(source))
    if name:
        (tree,) = [each for each in tree.body if getattr(each, "name", None) == name]
        tree.decorator_list = []
    return sources.digest(tree)


def imported(module, name):
    names = {}
    exec(f"from {module} import {name}", names)
    return names[name]
