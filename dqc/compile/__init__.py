"""Regional compilation. It works on any torch module, quantized or not."""
