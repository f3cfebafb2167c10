"""The one loader. Every component of every source, be it a folder, the hub, one file or a live model, goes through:

read       `Stream.match`, `Stream.of_live`   each of a model's tensors gets a lazy reader, which checks its values
merge      `Stream.match`                     LoRAs are added to what those readers give
rewrite    `Choices.folded`, `Folding`        layers that see only the time are folded, where that beats their format
select     `Choices.of`                       which layers get which format, from the model's structure
calibrate  `Choices.calibrated`               those that ask for it are fitted to samples
quantize   `Choices.applied_to`, `Stream`     a few rows at a time
write      `to_memory`, `in_place`, `file_to_file`, `to_comfyui`
"""
