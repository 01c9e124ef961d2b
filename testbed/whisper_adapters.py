"""Adapters to merge. They are built and saved by PEFT itself."""

import peft
import torch
import transformers


def as_if_trained(model, strength, seed=0):
    """Move all that training would. A new adapter changes nothing, and so any merge of it would be right."""
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                noise = strength * torch.randn(weight.shape, generator=random)
                weight += weight * noise if "magnitude" in name else noise
    return model.eval()


def dora_adapter(base_folder, out_folder):
    """A DoRA with rank and alpha patterns, mild enough that a real Whisper still transcribes well."""
    base = transformers.WhisperForConditionalGeneration.from_pretrained(base_folder, dtype=torch.float32)
    config = peft.LoraConfig(
        r=8,
        lora_alpha=16,
        use_dora=True,
        target_modules=["q_proj", "v_proj", "fc1"],
        rank_pattern={"fc1": 4, r"decoder\.layers\.0\..*v_proj": 16},
        alpha_pattern={"encoder_attn.q_proj": 4},
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, config)
    as_if_trained(model, 2e-3).save_pretrained(out_folder)
    return out_folder
