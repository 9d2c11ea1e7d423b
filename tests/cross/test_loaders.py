"""The Hugging Face loaders with torch and Accelerate."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import unified_trainer_hf as hf
from loader_kit import (
    BARE,
    CASE_9,
    A,
    assert_packed_is_as_alone,
    chat,
    numbers,
    save_processor,
    take,
    training,
    validation,
    write_samples,
)
from support import run_python

TOKENIZER = numbers(template=BARE)
TEN = [{"token_ids": [one] * 3} for one in range(10, 20)]

RANK = """
import json, types
import datasets, datasets.distributed, lightning, torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
import unified_trainer_hf as hf

accelerator, tokenizer = Accelerator(cpu=True), types.SimpleNamespace(eos_token_id=2)

def validate(rows):
    data = [{"token_ids": row} for row in rows] if accelerator.is_main_process else None
    loader = hf.create_validation_dataloader(accelerator, 0, tokenizer, 4, data, "text", 0, 0, 2)
    return [{key: value.tolist() for key, value in batch.items()} for batch in loader]

rows = [{"token_ids": [one] * 3} for one in range(10, 22)]
rank = accelerator.process_index

def train(data=rows):
    return hf.create_train_dataloader(0, tokenizer, 4, data, "text", 0, 0, 2)

def windows(**options):
    dataset = hf.ConstantLengthDataset(tokenizer, rows, True, 4, fim_rate=0, label_shift=False)
    return DataLoader(dataset, 2, **options)

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.batches.append(batch)
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

def firsts(loader):
    return [one for _, batch in zip(range(3), loader) for one in batch["input_ids"][:, 0].tolist()]

found = {"validation": validate([[10, 11, 12], [20, 21], [30, 31, 32, 33]])}
try:
    validate([[5]])
except ValueError as error:
    found["error"] = str(error)
found["sharded"] = firsts(train().shard(rank, 2))
found["prepared"] = firsts(accelerator.prepare(train()))
found["sharded and prepared"] = firsts(accelerator.prepare(train().shard(rank, 2)))
found["left alone"] = firsts(train())
found["whole"] = firsts(train().shard(0, 1))
stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
split = train(datasets.distributed.split_dataset_by_node(stream, rank, 2))
found["split by node"] = firsts(split)
found["windows"] = firsts(windows())
found["windows prepared"] = firsts(accelerator.prepare(windows(num_workers=1)))
found["windows spawned"] = firsts(windows(num_workers=1, multiprocessing_context="spawn"))
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=3, barebones=True)
trainer.fit(module := Module(), train())
found["lightning"] = firsts(module.batches)
accelerator.wait_for_everyone()
accelerator.state.destroy_process_group()
print(json.dumps(found))
"""


def test_the_training_loader_gives_tensors_and_resumes_with_workers():
    def loader(workers):
        return hf.create_train_dataloader(**training(TOKENIZER, TEN, micro_batch_size=2, num_workers=workers))

    random_state = torch.get_rng_state()
    batch = next(iter(alone := loader(0)))
    assert isinstance(alone, DataLoader) and torch.equal(random_state, torch.get_rng_state())
    assert {key: (value.dtype, value.shape) for key, value in batch.items()} == dict.fromkeys(
        ("input_ids", "targets"), (torch.int64, (2, 4))
    )
    whole, paused, resumed = take(alone, 12), loader(2), loader(2)
    assert take(paused, 3) == whole[:3]
    resumed.load_state_dict(json.loads(json.dumps(paused.state_dict())))
    assert take(resumed, 9) == whole[3:]


def test_the_validation_loader_has_a_length_and_stays_as_it_is():
    loader = hf.create_validation_dataloader(**validation(TOKENIZER, A))
    [batch] = loader
    assert isinstance(loader, DataLoader) and len(loader) == 1 and batch["cu_seqlens"].dtype == torch.int32
    batch["input_ids"].zero_()
    assert take(loader) == [CASE_9]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 2, 3])
def test_a_data_loaders_workers_share_the_windows(workers):
    stream = datasets.Dataset.from_list(TEN).to_iterable_dataset(num_shards=2)
    dataset = hf.ConstantLengthDataset(TOKENIZER, stream, seq_length=4, fim_rate=0, label_shift=False)
    found = take(DataLoader(dataset, batch_size=None, num_workers=workers, timeout=60 * bool(workers)))
    assert found == take(dataset)
    assert sorted(window["input_ids"][0] for window in found) == list(range(10, 20))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_resume_once_and_leave_no_stale_state():
    dataset = hf.ConstantLengthDataset(TOKENIZER, TEN, seq_length=4, fim_rate=0, label_shift=False)
    whole = take(dataset)
    take(dataset, 3)
    dataset.load_state_dict(dataset.state_dict())
    loader = DataLoader(dataset, batch_size=None, num_workers=2, timeout=60)
    assert [take(loader), take(loader)] == [whole[3:], whole]
    with pytest.raises(ValueError, match=r"workers have read.*`create_train_dataloader`"):
        dataset.state_dict()


@pytest.mark.slow
def test_each_of_two_ranks_gets_its_own_batches_by_every_route():
    pytest.importorskip("accelerate")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}

    def run(rank):
        done = run_python("-c", RANK, env=os.environ | group | {"RANK": rank, "LOCAL_RANK": rank})
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        main, other = pool.map(run, "01")
    for route in ("sharded", "split by node", "windows", "windows prepared", "windows spawned"):
        assert sorted(main[route] + other[route]) == list(range(10, 22)), route
    assert main["whole"] == other["whole"]
    for rank in (main, other):
        assert rank["validation"] == [CASE_9] and "fewer than the 9 tokens" in rank["error"]
        for route in ("left alone", "prepared", "sharded and prepared", "lightning"):
            assert rank[route] == rank["sharded"], route


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", [GPT2Config, LlamaConfig])
def test_a_packed_conversation_scores_as_alone(family, attention):
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = family(**sizes, intermediate_size=16, initializer_range=0.5, bos_token_id=1, eos_token_id=2)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    data = [{"messages": chat(" ".join(map(str, range(10 * one, 11 * one))), "9")} for one in range(1, 6)]
    args = {"dataset": data, "block_size": 12, "micro_batch_size": 2}
    [batch] = hf.prepare_validation_dataloader(args, TOKENIZER, data_layout="packed_varlen")
    assert batch["max_length_q"] == 6 and batch["cu_seq_lens_q"].dtype == torch.int32
    assert_packed_is_as_alone(model, batch, 1e-4)


def test_images_arrive_as_tensors(tmp_path):
    args = {"dataset_path": write_samples(tmp_path / "data", [(["red.png"], ["11"])]), "block_size": 16}
    [batch] = hf.prepare_multimodal_validation_dataloader(
        args, checkpoint_dir=save_processor(tmp_path / "model"), data_layout="padded_varlen"
    )
    assert (batch["pixel_values"].dtype, batch["pixel_values"].shape) == (torch.float32, (1, 1, 3, 8, 8))
    assert batch["labels"].tolist() == [[-100] * 7 + [11, 2] + [-100] * 6]


def test_padding_keeps_the_dtype_and_the_device():
    square = torch.tensor([[1, 2], [3, 4]], dtype=torch.bfloat16)
    padded = hf.create_padded_tensor(square.T, (3, 3), -1)
    assert padded.tolist() == [[1, 3, -1], [2, 4, -1], [-1, -1, -1]] and padded.dtype == torch.bfloat16
    assert hf.create_padded_tensor(square.to("meta"), (3, 3)).is_meta
    assert hf.create_padded_tensor(square, square.shape) is square
