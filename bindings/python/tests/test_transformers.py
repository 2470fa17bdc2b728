"""Models with `attn_implementation="tilefold"` against the same models with eager attention in float32."""

import copy
import itertools

import pytest
import torch
import transformers as hf
from reference import error

import tilefold

tilefold.transformers.register()

# Large weights make attention sharp, so that a wrong mask shows.
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "initializer_range": 0.15,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
    "gpt_oss": {
        "sliding_window": 6,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
    "llama4_text": {"attention_chunk_size": 5, "moe_layers": [], "intermediate_size_mlp": 64},
}
PADDINGS = {"none": [], "left": range(7), "right": range(15, 24), "gaps": [0, 3, 4, 20]}


@pytest.fixture
def dtype(device):
    return torch.float16 if device.type == "cuda" else torch.float32


@pytest.fixture
def close(dtype):
    """In float16, the other layers round too."""

    def check(found, wanted):
        assert error(found, wanted) < (1e-4 if dtype == torch.float32 else 2e-2)

    return check


@pytest.fixture
def pair(device, dtype):
    def make(name, auto=hf.AutoModelForCausalLM, **settings):
        settings = SIZES | HEADS | DECODERS[name] | settings if name in DECODERS else settings
        config = hf.AutoConfig.for_model(name, **TOKENS | settings)
        ours, eager = (
            auto.from_config(copy.deepcopy(config), attn_implementation=how) for how in ("tilefold", "eager")
        )
        eager.load_state_dict(ours.to(dtype).state_dict())
        return ours.to(device).eval(), eager.to(device).eval()

    return make


def batch(device, padding="none"):
    tokens, mask = torch.randint(2, 64, (2, 24), device=device), torch.ones(2, 24, dtype=torch.long, device=device)
    mask[1, list(PADDINGS[padding])] = 0
    return tokens, mask


def gradient(model, logits):
    model.zero_grad()
    logits.float().sin().sum().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def matches(close, ours, eager, kept, *inputs, **keywords):
    """In training and in inference, at the tokens that are `kept`."""
    found, wanted = (model(*inputs, **keywords).logits[kept.bool()] for model in (ours, eager))
    close(found, wanted)
    close(gradient(ours, found), gradient(eager, wanted))
    with torch.no_grad():
        close(ours(*inputs, **keywords).logits[kept.bool()], wanted)


@pytest.mark.parametrize(
    ("name", "padding"),
    [
        ("llama", "gaps"),
        ("mistral", "gaps"),
        ("llama4_text", "gaps"),
        *[(name, padding) for name in DECODERS for padding in ("none", "left", "right")],
    ],
)
def test_padded_decoders_match_in_inference_and_training(pair, device, close, name, padding):
    tokens, mask = batch(device, padding)
    matches(close, *pair(name), mask, tokens, attention_mask=mask)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "padding"),
    [
        ("llama", "none"),
        ("llama", "right"),
        ("gemma2", "left"),
        ("gpt_oss", "left"),
        ("llama4_text", "left"),
        ("mistral", "right"),
    ],
)
def test_generation_matches_with_both_caches(pair, device, close, name, padding, cache):
    (ours, eager), (tokens, mask) = pair(name), batch(device, padding)
    if padding == "right":
        # A second turn follows the first one's padding.
        mask[:, -2:] = 1
    how = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = ours.generate(tokens, attention_mask=mask, cache_implementation=cache, disable_compile=True, **how)
    mask = torch.nn.functional.pad(mask, (0, 4), value=1)
    wanted = eager(result.sequences[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    close(torch.stack(result.logits, 1), wanted[:, -5:])


def test_generation_compiles_its_step_once(pair, device, close, compiler):
    (ours, _), (tokens, mask) = pair("llama"), batch(device, "left")
    how = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    config = hf.CompileConfig(fullgraph=True, backend=compiler, mode="reduce-overhead" if tokens.is_cuda else None)
    config._compile_all_devices = True
    with torch._dynamo.config.patch(error_on_recompile=True):
        found = ours.generate(tokens, attention_mask=mask, cache_implementation="static", compile_config=config, **how)
    wanted = ours.generate(tokens, attention_mask=mask, **how)
    close(torch.stack(found.logits), torch.stack(wanted.logits))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *itertools.product(["llama", "mistral"], ["position_ids", "no cache", "a mask of ones", "cu_seq_lens"]),
        # Llama 4 keeps `position_ids` from its attention.
        *itertools.product(["llama4_text"], ["no cache", "cu_seq_lens"]),
    ],
)
def test_packed_documents_do_not_see_each_other(pair, device, close, name, given):
    (ours, eager), (tokens, mask) = pair(name), batch(device)
    documents = tokens.flatten().split([9, 1, 38])
    positions = torch.cat([torch.arange(len(document), device=device) for document in documents])[None]
    cu = torch.tensor([0, 9, 10, 48], device=device, dtype=torch.int32)
    more = {
        "no cache": {"use_cache": False},
        "a mask of ones": {"attention_mask": mask.view(1, -1)},
        "cu_seq_lens": {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu, "max_length_q": 38, "max_length_k": 38},
    }
    found = ours(tokens.view(1, -1), position_ids=positions, **more.get(given, {})).logits
    wanted = torch.cat([eager(document[None]).logits for document in documents], 1)
    close(found, wanted)
    close(gradient(ours, found), gradient(eager, wanted))


@pytest.mark.parametrize("given", ["padding", "documents"])
def test_a_whole_model_compiles_for_training(pair, device, close, compiler, given):
    (ours, eager), (tokens, mask) = pair("mistral", num_hidden_layers=1), batch(device, "right")
    positions = (torch.arange(24, device=device) % 10).expand(2, -1)
    inputs = {"use_cache": False} | ({"attention_mask": mask} if given == "padding" else {"position_ids": positions})
    compiled = torch.compile(ours, fullgraph=True, backend=compiler)
    found, wanted = (model(tokens, **inputs).logits[mask.bool()] for model in (compiled, eager))
    close(found, wanted)
    close(gradient(ours, found), gradient(eager, wanted))


def test_gradient_checkpointing_replays_dropout(pair, device, close):
    (ours, _), (tokens, mask) = pair("llama", attention_dropout=0.3), batch(device, "right")

    def step():
        torch.manual_seed(1)
        return gradient(ours, ours.train()(tokens, attention_mask=mask, use_cache=False).logits)

    kept = step()
    ours.gradient_checkpointing_enable()
    close(step(), kept)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize(("name", "settings"), [("bert", {}), ("modernbert", {"local_attention": 8})])
def test_encoders_match(pair, device, close, name, settings, padding):
    ours, eager = pair(name, hf.AutoModel, **SIZES, num_attention_heads=2, **settings)
    tokens, mask = batch(device, padding)
    found, wanted = (model(tokens, attention_mask=mask).last_hidden_state[mask.bool()] for model in (ours, eager))
    close(found, wanted)
    close(gradient(ours, found), gradient(eager, wanted))
    with torch.no_grad():
        close(ours(tokens, attention_mask=mask).last_hidden_state[mask.bool()], wanted)


@pytest.mark.parametrize("length", [24, 7])
def test_cross_attention_matches_and_generates(pair, device, close, length):
    stack = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    ours, eager = pair("bart", hf.AutoModelForSeq2SeqLM, vocab_size=64, d_model=64, init_std=0.15, **stacks)
    tokens, mask = batch(device, "right")
    found, wanted = (model(tokens, mask, decoder_input_ids=tokens[:, :length]).logits for model in (ours, eager))
    close(found, wanted)
    close(gradient(ours, found), gradient(eager, wanted))
    result = ours.generate(
        tokens, attention_mask=mask, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    close(torch.stack(result.logits, 1), eager(tokens, mask, decoder_input_ids=result.sequences[:, :-1]).logits)


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_a_ready_made_mask_is_the_whole_pattern(pair, device, dtype, close, kind):
    (ours, eager), (tokens, _) = pair("mistral"), batch(device)
    seen = (torch.rand(2, 1, 24, 24, device=device) < 0.5) | torch.eye(24, dtype=torch.bool, device=device)
    added = torch.where(seen, 0.0, torch.finfo(dtype).min).to(dtype)
    found, wanted = ours(tokens, seen if kind == "bool" else added).logits, eager(tokens, added).logits
    close(found, wanted)
    close(gradient(ours, found), gradient(eager, wanted))


def masks(models, tokens, padding, make=hf.masking_utils.create_causal_mask, **overlays):
    embeddings = torch.empty(*tokens.shape, 0, device=tokens.device)
    return [make(model.config, embeddings, padding, None, **overlays) for model in models]


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("overlay", ["prefix", "image", "function"])
def test_overlays_match_and_a_prefix_stays_a_rule(pair, device, close, overlay, padding):
    """PaliGemma's prefix, and the image blocks and mask functions of Gemma 3."""
    (ours, eager), (tokens, kept) = pair("llama"), batch(device, padding)
    places = torch.arange(24, device=device).expand(2, -1)
    overlays = {
        "prefix": {"block_sequence_ids": torch.where(places < torch.tensor([[5], [12]], device=device), 0, -1)},
        "image": {"block_sequence_ids": torch.where((places > 8) & (places < 14), 0, -1)},
        "function": {"and_mask_function": lambda b, h, q, k: (k != 9) | (q < 13)},
    }
    mask, added = masks((ours, eager), tokens, kept, **overlays[overlay])
    assert (mask.entries is None) == (overlay == "prefix") or padding == "gaps"
    found, wanted = ours(tokens, mask).logits[kept.bool()], eager(tokens, added).logits[kept.bool()]
    close(found, wanted)
    close(gradient(ours, found), gradient(eager, wanted))
    with torch.no_grad():
        close(ours(tokens, mask).logits[kept.bool()], wanted)


def test_an_overlay_keeps_documents_apart_and_compiles(pair, device, close, compiler):
    (ours, eager), (tokens, _) = pair("llama", num_hidden_layers=1), batch(device)
    positions = (torch.arange(24, device=device) % 12).expand(2, -1)
    image = torch.where((positions > 2) & (positions < 8), 0, -1)

    def logits(model, tokens, image, **more):
        (mask,) = masks([model], tokens, torch.ones_like(tokens), block_sequence_ids=image)
        return model(tokens, mask, use_cache=False, **more).logits

    wanted = torch.cat([logits(eager, part, image[:, :12]) for part in tokens.split(12, 1)], 1)
    close(logits(ours, tokens, image, position_ids=positions), wanted)
    close(torch.compile(logits, fullgraph=True, backend=compiler)(ours, tokens, image), logits(eager, tokens, image))


def test_chunks_stay_a_rule(pair, device):
    (ours, _), (tokens, kept) = pair("llama4_text"), batch(device, "left")
    (mask,) = masks([ours], tokens, kept, hf.masking_utils.create_chunked_causal_mask)
    assert mask.chunk == 5 and mask.entries is None and mask.span is not None


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_position_biases_match_and_generate(pair, device, close, cache):
    sizes = {"vocab_size": 64, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    ours, eager = pair("t5", hf.AutoModelForSeq2SeqLM, decoder_start_token_id=1, **sizes)
    tokens, kept = batch(device, "right")
    matches(close, ours, eager, kept, tokens, kept, decoder_input_ids=tokens, decoder_attention_mask=kept)
    how = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    result = ours.generate(tokens, attention_mask=kept, cache_implementation=cache, **how)
    close(torch.stack(result.logits, 1), eager(tokens, kept, decoder_input_ids=result.sequences[:, :-1]).logits)


def test_heads_of_512_match(pair, device, close):
    (ours, eager), (tokens, _) = pair("llama", head_dim=512, num_hidden_layers=1), batch(device)
    with torch.no_grad():
        close(ours(tokens).logits, eager(tokens).logits)


def test_what_cannot_be_honoured_raises(pair, device):
    (llama, _), (tokens, _) = pair("llama"), batch(device)
    with pytest.raises(TypeError, match="`attention_mask`: found dtype torch.int64"):
        llama(tokens, attention_mask=torch.ones(2, 1, 24, 24, dtype=torch.long, device=device))
    with pytest.raises(ValueError, match="`output_attentions`"):
        llama(tokens, output_attentions=True)
    bloom, _ = pair("bloom", vocab_size=64, hidden_size=64, n_layer=1, n_head=2)
    with pytest.raises(ValueError, match="arithmetic on its attention mask"):
        bloom(tokens)


def test_smollm2_generates_eager_attentions_tokens_for_a_padded_batch():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    questions = ["Hello!", "What is the capital of France?", "Write one sentence about why the sky is blue at noon."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    assert not inputs["attention_mask"].all()
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="tilefold")
    found = model.generate(**inputs, max_new_tokens=20, do_sample=False)
    model.set_attn_implementation("eager")
    assert torch.equal(found, model.generate(**inputs, max_new_tokens=20, do_sample=False))
    assert "Paris" in tokenizer.decode(found[1])
