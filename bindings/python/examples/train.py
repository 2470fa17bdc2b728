"""Trains a small GPT-2 or Llama on the bytes of a text, with tilefold's attention, PyTorch's, or one after the other.

    python examples/train.py --model llama --attention tilefold sdpa

On a GPU it runs in bfloat16. With two attentions, both start from the same weights and see the same batches.
"""

import argparse
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PreTrainedConfig

import tilefold

HEAD_DIM = 64
# Query heads for each of Llama's KV heads.
GROUP = 4
WARM_UP_STEPS = 50


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)


def configure(arguments: argparse.Namespace) -> PreTrainedConfig:
    width = arguments.heads * HEAD_DIM
    shared = {
        "vocab_size": 256,
        "hidden_size": width,
        "num_hidden_layers": arguments.layers,
        "num_attention_heads": arguments.heads,
        "max_position_embeddings": arguments.length,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if arguments.model == "gpt2":
        # The two attentions would draw different dropout masks.
        return GPT2Config(**shared, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    return LlamaConfig(**shared, num_key_value_heads=arguments.heads // GROUP, intermediate_size=3 * width)


def train(arguments: argparse.Namespace, attention: str, text: torch.Tensor) -> History:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(configure(arguments), attn_implementation=attention).to(text.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.rate, fused=True)
    ramp = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP_STEPS, total_iters=WARM_UP_STEPS)
    windows, history = text.unfold(0, arguments.length, 1), History()
    for step, starts in enumerate(torch.randint(len(windows), (arguments.steps, arguments.batch)).to(text.device), 1):
        began, tokens = time.perf_counter(), windows[starts]
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ramp.step()
        history.losses.append(loss.item())
        history.norms.append(norm.item())
        history.seconds.append(time.perf_counter() - began)
        if step % 25 == 0 or step in (1, arguments.steps):
            print(f"{attention:8} step {step:4}  loss {history.losses[-1]:.4f}  gradient norm {history.norms[-1]:.4f}")
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=["gpt2", "llama"], default="llama")
    parser.add_argument("--attention", choices=["tilefold", "sdpa", "eager"], nargs="+", default=["tilefold"])
    parser.add_argument("--text", type=Path, help="the default is Python's own language reference")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rate", type=float, default=2e-4)
    for name, default in {"steps": 200, "batch": 4, "length": 2048, "layers": 4, "heads": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    data = arguments.text.read_bytes() if arguments.text else "".join(topics.values()).encode()
    if len(data) < arguments.length or arguments.heads % GROUP:
        parser.error(f"the text needs at least --length bytes, and --heads must be a multiple of {GROUP}")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).long().to(arguments.device)

    tilefold.transformers.register()
    histories = []
    for attention in arguments.attention:
        histories.append(train(arguments, attention, text))
        print(f"{attention:8} {statistics.median(histories[-1].seconds) * 1e3:.2f} ms a step")
        if text.is_cuda:
            print(f"{attention:8} {torch.cuda.max_memory_allocated(text.device) / 2**20:.0f} MiB at the peak")
            torch.cuda.reset_peak_memory_stats(text.device)
    first = histories[0]
    for attention, other in zip(arguments.attention[1:], histories[1:], strict=True):
        for name, ours, theirs in (("loss", first.losses, other.losses), ("gradient norm", first.norms, other.norms)):
            gaps = [abs(one / another - 1) for one, another in zip(ours, theirs, strict=True)]
            print(f"{name} differs from {attention}'s by {statistics.median(gaps):.3%}, and at most {max(gaps):.3%}")


if __name__ == "__main__":
    main()
