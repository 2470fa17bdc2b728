"""transformers models that are divided among ranks, against the same models with eager attention on one device."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from reference import error
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import tilefold
from tilefold.distributed import shard_batch
from tilefold.transformers import enable_context_parallel

# Large weights make attention sharp, so that a wrong mask shows.
SETTINGS = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.15, "pad_token_id": 0}
SETTINGS |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SETTINGS |= {"bos_token_id": 1, "eos_token_id": None}
# Imported before the ranks are forked.
CLASSES = (hf.LlamaForCausalLM, hf.GptOssForCausalLM, hf.Lfm2ForCausalLM, hf.BloomForCausalLM)


def make(ranks, name="llama", **settings):
    config = hf.AutoConfig.for_model(name, **SETTINGS | settings)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(ranks.device)


def outcome(model, batch):
    """The loss and every gradient."""
    model.zero_grad()
    with torch.autocast(model.device.type, torch.float16, enabled=model.device.type == "cuda"):
        loss = model(**batch).loss
    loss.backward()
    return torch.cat([loss.detach()[None], *(weight.grad.flatten() for weight in model.parameters())])


def assert_adds_up(divided, whole, batch, **sharding):
    found, wanted = outcome(divided, shard_batch(**batch, **sharding)), outcome(whole, batch | {"use_cache": False})
    dist.all_reduce(found, group=sharding.get("group"))
    bound = 2e-2 if found.is_cuda else 1e-4
    assert error(found[:1], wanted[:1]) < bound / 10 and error(found[1:], wanted[1:]) < bound


def batch_of(ranks):
    tokens = torch.randint(2, 64, (2, 23)).to(ranks.device)
    return {"input_ids": tokens, "labels": tokens}


def check_every_registered_attention_is_switched_and_cannot_come_back(ranks):
    tilefold.transformers.register()
    hf.AttentionInterface.register("a_users_own", ALL_ATTENTION_FUNCTIONS["sdpa"])
    whole, batch = make(ranks, num_hidden_layers=1), batch_of(ranks)
    for group in ranks.of(2):
        enable_context_parallel(copy.deepcopy(whole), group)
        names = ["eager", *ALL_ATTENTION_FUNCTIONS.valid_keys()]
        assert {"sdpa", "flash_attention_2", "flash_attention_3", "flex_attention", "tilefold", "a_users_own"} < {
            *names
        }
        for name in names:
            divided = copy.deepcopy(whole)
            # As if it had been loaded so, which would need each one's package.
            divided.config._attn_implementation = name
            if name == "tilefold_context_parallel":
                with pytest.raises(ValueError, match="enable_context_parallel"):
                    divided(**batch)
            enable_context_parallel(divided, group)
            assert "forward" not in {key for module in divided.modules() for key in vars(module)}
            assert_adds_up(divided, whole, batch, group=group)
            if name != "tilefold_context_parallel":
                divided.config._attn_implementation = name if dist.get_rank(group) == 1 else "tilefold_context_parallel"
                with pytest.raises(ValueError, match="On rank 1, its attention was changed"):
                    divided(**shard_batch(**batch, group=group))


def check_models_match_one_device(ranks):
    batch = batch_of(ranks)
    positions = torch.tensor([[*range(9), *range(14)], [*range(20), *range(3)]], device=ranks.device)
    mask = torch.arange(23, device=ranks.device) < torch.tensor([[23], [17]], device=ranks.device)
    padded = batch | {"attention_mask": mask.long(), "labels": batch["labels"].masked_fill(~mask, -100)}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    for scheme, name, settings, inputs in [
        ("zigzag", "gpt_oss", {"sliding_window": 9} | experts, batch),
        ("zigzag", "llama", {}, batch | {"position_ids": positions}),
        ("llama3", "llama", {}, batch | {"position_ids": positions}),
        ("ring", "llama", {}, padded),
        ("ulysses", "llama", {}, batch),
    ]:
        whole = make(ranks, name, **settings)
        divided = copy.deepcopy(whole)
        enable_context_parallel(divided, scheme=scheme)
        if "position_ids" in inputs:
            getattr(divided, "activation_checkpointing_enable", divided.gradient_checkpointing_enable)()
        assert_adds_up(divided, whole, inputs, scheme=scheme)


def check_a_batch_that_is_not_divided_rightly_is_refused(ranks):
    model, batch = make(ranks, num_hidden_layers=1), batch_of(ranks)
    enable_context_parallel(model.to(ranks.dtype))
    own = shard_batch(**batch)
    for message, inputs in [
        ("lacks tokens, or `position_ids`", batch),
        ("are not its own", batch | {"position_ids": torch.arange(23, device=ranks.device)[None]}),
        ("are not its own", shard_batch(**batch, scheme="ring")),
        ("hides something", own | {"attention_mask": torch.zeros_like(own["input_ids"])}),
        ("no `shift_labels`", own | {"shift_labels": None}),
    ]:
        with pytest.raises(ValueError, match=message):
            model(**inputs)


def check_models_that_would_go_wrong_are_refused(ranks):
    twice = make(ranks)
    enable_context_parallel(twice)
    for message, model in [
        ("it already is", twice),
        ("layers of the types", make(ranks, "lfm2", layer_types=["conv", "full_attention"])),
        ("no `position_ids`", make(ranks, "bloom")),
        ("rotary frequencies", make(ranks, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})),
    ]:
        with pytest.raises(ValueError, match=message):
            enable_context_parallel(model)
    model = make(ranks, is_causal=False)
    enable_context_parallel(model)
    with pytest.raises(ValueError, match="can only be causal"):
        model(**shard_batch(**batch_of(ranks)))
