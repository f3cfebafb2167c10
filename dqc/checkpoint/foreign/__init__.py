"""Other tools' layouts: vLLM-Omni's, ModelOpt's, compressed-tensors' and ComfyUI's. See docs/importing.md."""
