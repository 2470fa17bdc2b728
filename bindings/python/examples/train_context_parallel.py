"""Trains a small Llama with each sequence divided among the ranks, beside a copy that sees it whole on one device.

    torchrun --standalone --nproc-per-node 2 examples/train_context_parallel.py

With GPUs it runs over NCCL in bfloat16, and otherwise over Gloo in float32.
"""

import argparse
import copy
import os
import typing
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import tilefold
from tilefold.distributed import Scheme, shard_batch


def join() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL lets ranks share a GPU only if each takes itself for another host.
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def step(
    model: LlamaForCausalLM, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor], divided: bool
) -> float:
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type == "cuda"):
        loss = model(**batch, use_cache=False).loss
    loss.backward()
    loss = loss.detach()
    if divided:
        # Each rank has its own terms of the loss and of the gradients.
        for term in (loss, *(weight.grad for weight in model.parameters())):
            dist.all_reduce(term)
    optimizer.step()
    optimizer.zero_grad()
    return float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scheme", choices=typing.get_args(Scheme), default="zigzag")
    for name, default in {"steps": 20, "length": 1001, "layers": 2, "head-dim": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, device = parser.parse_args(), join()

    # Every rank draws the same weights and batches.
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()))
    sizes = {"hidden_size": 4 * arguments.head_dim, "intermediate_size": 8 * arguments.head_dim, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": arguments.layers}
    with torch.device(device):
        divided = LlamaForCausalLM(LlamaConfig.from_dict(sizes | heads))
    whole = copy.deepcopy(divided)
    tilefold.transformers.enable_context_parallel(divided, scheme=arguments.scheme)
    optimizers = [torch.optim.AdamW(model.parameters(), lr=2e-3) for model in (divided, whole)]

    for number in range(arguments.steps):
        starts = torch.randint(len(text) - arguments.length, (2, 1))
        tokens = text[starts + torch.arange(arguments.length)].to(device)
        loss = step(divided, optimizers[0], shard_batch(tokens, labels=tokens, scheme=arguments.scheme), True)
        if dist.get_rank() == 0:
            alone = step(whole, optimizers[1], {"input_ids": tokens, "labels": tokens}, False)
            print(f"step {number}: loss {loss:.6f} on {dist.get_world_size()} ranks, {alone:.6f} on one device")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
