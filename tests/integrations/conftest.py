import diffusers
import pytest
import transformers

import dqc
from dqc.integrations import pretrained


@pytest.fixture
def registered(monkeypatch):
    """Undone afterwards, since other tests need the plain libraries."""
    for base in (diffusers.ModelMixin, transformers.PreTrainedModel):
        for name in ("from_pretrained", "save_pretrained"):
            monkeypatch.setattr(base, name, vars(base)[name])
    for mixin in (diffusers.loaders.FromOriginalModelMixin, diffusers.loaders.FromSingleFileMixin):
        monkeypatch.setattr(mixin, "from_single_file", vars(mixin)["from_single_file"])
    dqc.register()
    dqc.register()
    yield
    for registry in (pretrained.diffusers_registry, pretrained.transformers_registry):
        del registry.AUTO_QUANTIZATION_CONFIG_MAPPING["dqc"]
        del registry.AUTO_QUANTIZER_MAPPING["dqc"]
