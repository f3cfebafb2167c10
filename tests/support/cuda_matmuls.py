"""Stand-ins for torch's CUDA matmuls, which compute on a CPU and enforce CUDA's rules on their operands."""

import torch

from dqc.quant_methods.scheme import ELEMENTS


def strict_scaled_mm(a, b, scale_a, scale_b, bias=None, out_dtype=None, use_fast_accum=False):
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert a.shape[1] % 16 == b.shape[1] % 16 == 0
    assert a.is_contiguous()
    assert b.T.is_contiguous()
    assert scale_a.dtype == scale_b.dtype == torch.float32
    if not scale_a.numel() == scale_b.numel() == 1:
        assert (scale_a.shape, scale_b.shape) == ((a.shape[0], 1), (1, b.shape[1]))
        assert scale_a.is_contiguous()
        assert scale_b.is_contiguous()
        assert out_dtype != torch.float32 or torch.__version__ >= "2.14"
        assert out_dtype != torch.float16 or bias is not None
    assert bias is None or (bias.shape == (b.shape[1],) and bias.dtype == out_dtype != torch.float32)
    return (a.float() @ b.float() * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)


def strict_block_fp8_mm(a, b, scale_a, scale_b, output_dtype):
    rows, blocks = len(a), a.shape[1] // 128
    assert a.dtype == b.dtype == torch.float8_e4m3fn
    assert a.is_contiguous()
    assert b.T.is_contiguous()
    assert rows % 4 == a.shape[1] % 128 == b.shape[1] % 128 == 0
    for scales, shape in ((scale_a, (rows, blocks)), (scale_b, (blocks + -blocks % 4, b.shape[1] // 128))):
        assert (scales.dtype, scales.shape, scales.stride()) == (torch.float32, shape, (1, shape[0]))
    right_scales = scale_b[:blocks].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (a.float() * scale_a.repeat_interleave(128, 1) @ (b.float() * right_scales)).to(output_dtype)


def strict_block_scaled_mm(
    a, b, scale_a, kind_a, scale_b, kind_b, swizzle_a=None, swizzle_b=None, *, bias=None, output_dtype
):
    kinds = torch.nn.functional.ScalingType
    if (kind_a, kind_b) == (kinds.BlockWise1x128, kinds.BlockWise128x128):
        assert bias is None
        return strict_block_fp8_mm(a, b, scale_a, scale_b, output_dtype)
    assert swizzle_a == swizzle_b == torch.nn.functional.SwizzleType.SWIZZLE_32_4_4
    width = 32 if kind_a == kind_b == kinds.BlockWise1x32 else 16

    assert scale_a.dtype == scale_b.dtype == (torch.float8_e8m0fnu if width == 32 else torch.float8_e4m3fn)
    if bias is not None:
        assert (bias.shape, bias.dtype) == ((b.shape[1],), output_dtype)
        assert (a.dtype, width) != (torch.float4_e2m1fn_x2, 32), "torch's MXFP4 kernel ignores a bias"

    def values(codes, swizzled):
        assert codes.is_contiguous()
        is_fp4 = codes.dtype == torch.float4_e2m1fn_x2
        dense = ELEMENTS["e2m1"].decode(codes.view(torch.uint8)) if is_fp4 else codes.float()
        row, block = torch.arange(len(dense))[:, None], torch.arange(dense.shape[1])[None] // width
        across = -(-dense.shape[1] // (4 * width))
        assert swizzled.numel() == -(-len(dense) // 128) * across * 512
        # The offset of a scale, as cuBLAS documents it.
        return (
            dense
            * swizzled.float()[
                (row // 128 * across + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
            ]
        )

    assert a.shape[1] % 16 == b.shape[1] % 16 == 0
    return (values(a, scale_a) @ values(b.T, scale_b).T + (0 if bias is None else bias)).to(output_dtype)


def strict_int_mm(a, b):
    assert a.dtype == b.dtype == torch.int8
    assert a.shape[0] > 16
    assert a.shape[1] % 8 == b.shape[1] % 8 == 0
    assert a.is_contiguous()
    assert b.T.is_contiguous()
    return a.int() @ b.int()


STAND_INS = {
    "torch._scaled_mm": strict_scaled_mm,
    "torch._int_mm": strict_int_mm,
    "torch.nn.functional.scaled_mm": strict_block_scaled_mm,
}
