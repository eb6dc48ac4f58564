"""LoRA adapters with seeded random weights, as PEFT itself saves them. They are cached between runs."""

from filelock import FileLock

from modelserver_serving.weights.hashing import key_of
from tests.support.machine import DEV_CACHE


def random_adapter(base, seed=0, strength=0.05, **settings):
    """Return the folder of an adapter for the safetensors model in `base`. `settings` go to `LoraConfig`."""
    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | settings
    folder = DEV_CACHE / "tiny" / f"adapter-{key_of(str(base), seed, strength, settings)[:10]}"
    with FileLock(f"{folder}.lock"):
        if not (folder / "adapter_config.json").exists():
            _write_adapter(base, folder, seed, strength, settings)
    return folder


def with_peft(base, adapter):
    """Return the model as PEFT computes it. Without `adapter`, that is the base."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    reads_images = (base / "preprocessor_config.json").exists()
    model_class = AutoModelForImageTextToText if reads_images else AutoModelForCausalLM
    model = model_class.from_pretrained(base, dtype=torch.float32)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def _write_adapter(base, folder, seed, strength, settings):
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    model = get_peft_model(with_peft(base, None), LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # It starts at zero.
            torch.nn.init.normal_(parameter, std=strength)
    model.save_pretrained(folder)
