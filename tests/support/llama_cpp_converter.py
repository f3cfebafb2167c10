"""llama_cpp_converter.py CHECKOUT FOLDER...: llama.cpp's own converter on small models, which have no tokenizer."""

import sys
from pathlib import Path


def main(checkout, *folders):
    sys.path[:1] = [checkout, f"{checkout}/gguf-py"]
    import conversion
    import gguf

    for folder in map(Path, folders):
        settings = conversion.ModelBase.load_hparams(folder, False)
        for kind, name in ((conversion.ModelType.TEXT, "model"), (conversion.ModelType.MMPROJ, "mmproj")):
            if name == "model" or "vision_config" in settings:
                # It knows UMT5's encoder only under T5's name.
                architecture = conversion.get_model_architecture(settings, kind).replace("UMT5", "T5")
                converter = conversion.get_model_class(architecture, mmproj=name == "mmproj")
                converter.set_vocab = lambda self: None
                converter.get_token_id = lambda self, token: 3
                for inner in vars(converter).values():
                    if isinstance(inner, type):
                        inner.set_vocab = converter.set_vocab
                converter(folder, gguf.LlamaFileType.ALL_F32, folder / f"{name}.gguf").write()


if __name__ == "__main__":
    main(*sys.argv[1:])
