"""dqc's nodes for ComfyUI. See docs/comfyui.md.

dqc's own loader fills diffusers' model, and its tensors then move into ComfyUI's, so both compute the same.
`nodes`, `model`, `linear` and `speedups` import ComfyUI. The other files need none of it.
"""
