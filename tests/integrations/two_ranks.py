"""Trains with two-process DDP under each trainer. Ranks are forked from this fresh process, to import only once."""

import os
import pickle

import hf_runs as hf
import lightning_runs as pl
import torch
import torch.distributed as dist
import transformers.trainer  # noqa: F401  # transformers would import it lazily, in each rank
from torch.nn.parallel import DistributedDataParallel
from trainer_checks import assert_equal

import fastdrop


def hugging_face_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
    whole = hf.trainer(hf.bert(), ddp_backend="gloo")
    assert hf.fused_norms(whole.train) == 8 and fastdrop.is_enabled()
    assert type(whole.model_wrapped) is DistributedDataParallel
    dist.barrier()
    resumed = hf.trainer(hf.bert(), ddp_backend="gloo", save_strategy="no")
    resumed.train("out/checkpoint-2")
    assert_equal(resumed.model.state_dict(), whole.model.state_dict())
    torch.save(whole.model.state_dict(), f"hugging_face{rank}.pt")
    dist.destroy_process_group()


class LightningRank(pl.Model):
    def training_step(self, x):
        assert fastdrop.is_enabled() and type(self.trainer.model) is DistributedDataParallel
        with pl.spy() as fused:
            loss = super().training_step(x)
        assert fused.call_count == 1
        return loss

    def on_train_end(self):
        torch.save(self.state_dict(), f"lightning{self.global_rank}.pt")


if __name__ == "__main__":
    torch.multiprocessing.start_processes(hugging_face_rank, nprocs=2, start_method="fork")
    trainer = pl.trainer(strategy="ddp_fork", devices=2)
    trainer.callbacks = pickle.loads(pickle.dumps(trainer.callbacks))  # as ddp_spawn sends them
    trainer.fit(LightningRank())
    assert not fastdrop.is_enabled()
