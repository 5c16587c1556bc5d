"""Runs training jobs through plain Lightning. As a script, one launch of N ranks serves a list of them."""

import gc
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import commands
import engines
import tiny
import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from pytorch_lightning import Callback, Trainer
from safetensors.torch import save_file
from torch.autograd.graph import saved_tensors_hooks

import nemo_rl
from nemo_rl.algorithms.settings import ALGORITHMS
from nemo_rl.engine.model.stage import Stage
from nemo_rl.engine.model.weight_init import WeightInit
from nemo_rl.engine.parallel.collectives import Group
from nemo_rl.models import budgets
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.tensors import TensorFiles, slice_key
from nemo_rl.processes import die_with_parent
from nemo_rl.types.sampler import Sampling


class KeepGradients(Callback):
    """Keeps those of the last update, before an evaluation's KV cache takes their memory."""

    def on_train_start(self, trainer, algorithm):
        self.grads = {}
        after_updates = algorithm.after_updates
        algorithm.after_updates = lambda: (self.keep(algorithm), after_updates())

    def keep(self, algorithm):
        self.grads = {
            slice_key(piece): piece.view.cpu().contiguous().clone()
            for name, policy in algorithm.policies.items()
            for shard in policy.optimizer.shards
            if shard.unique and shard.master.grad is not None
            for piece in policy.state.slices(shard.weight, shard.master.grad, shard.first, f"{name}/")
        }

    def on_train_end(self, trainer, algorithm):
        save_file(self.grads, trainer.strategy.folder.path / f"grads_{trainer.global_rank}.safetensors")


class Preempt(Callback):
    """Signals the last rank alone, in the backward pass of a step."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, algorithm, *_):
        if trainer.global_step + 1 == self.step and trainer.global_rank == trainer.world_size - 1:
            norm = algorithm.policy.stage.decoder.layers[-1].mlp_norm
            norm.register_forward_hook(self.arm)

    def arm(self, module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _: os.kill(os.getpid(), signal.SIGUSR1))


def make(job):
    return getattr(nemo_rl, ALGORITHMS[job["name"]])(
        job["model"],
        reward_fn=job.get("reward_fn", tiny.vowels),
        optim=job.get("optim"),
        generation=job.get("generation"),
        reward=job.get("reward"),
        rollout=job.get("rollout"),
        **job.get("algorithm", {}),
    )


def fit(job, folder, devices=1, callbacks=()):
    algorithm = make(job)
    strategy = nemo_rl.MegatronStrategy(
        **job.get("parallel", {}), max_tokens=job["batch"].get("max_tokens"), run={"dir": folder, **job.get("run", {})}
    )
    judges = [nemo_rl.WinRate(**job["judge"])] if "judge" in job else []
    trainer = Trainer(
        strategy=strategy,
        devices=devices,
        num_nodes=int(os.environ.get("NODES", "1")),
        logger=False,
        callbacks=[
            *[KeepGradients()] * job.get("keep_gradients", "probe" not in job),
            Preempt(job.get("preempt")),
            *callbacks,
            *judges,
        ],
        **{"accelerator": "cpu", "max_steps": 3, **job.get("trainer", {})},
    )
    data = nemo_rl.DataModule(
        job["train"], job["eval"], job["batch"]["size"], **{"shuffle": False, "format": "raw", **job.get("data", {})}
    )
    try:
        # A report takes longer than the run.
        with nullcontext() if job.get("report") else patch("nemo_rl.run.supervisor.write_page"), watching(job, folder):
            trainer.fit(algorithm, data)
    except SystemExit as stop:
        assert job["preempt"] and stop.code == 75
    if "count" in job:
        count_bytes(algorithm)
    if "probe" in job:
        probe(algorithm, **job["probe"])
    return algorithm


@contextmanager
def watching(job, folder):
    """Keeps what the job asks for: the tensors that a rank `reads` at its start, or a `trace` of its updates."""
    found, fill, forward, reduce = [], WeightInit.fill, Stage.forward, Group.start_reduce_scatter

    def traced(stage, micro_batch, chunk):
        if not torch.is_grad_enabled():
            return forward(stage, micro_batch, chunk)

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        def mark(layer, inputs, output):
            output.register_hook(lambda _: found.append("the first layer's backward pass"))

        kept, weights = {}, {x.untyped_storage().data_ptr() for x in stage.parameters()}
        with stage.decoder.layers[0].register_forward_hook(mark), saved_tensors_hooks(keep, lambda x: x):
            output = forward(stage, micro_batch, chunk)
        found.append(sum(size for address, size in kept.items() if address not in weights))
        return output

    with ExitStack() as stack:
        if job.get("reads"):
            stack.enter_context(patch.object(WeightInit, "fill", lambda *x: found.append(x[1].name) or fill(*x)))
        if job.get("trace"):
            stack.enter_context(patch.object(Stage, "forward", traced))
            stack.enter_context(
                patch.object(Group, "start_reduce_scatter", lambda *x: found.append("bucket") or reduce(*x))
            )
            stack.enter_context(patch.object(budgets, "BUCKET_ELEMENTS", 5000))
            stack.enter_context(patch.object(budgets, "FILE_BYTES", 50_000))  # so that several ranks write the export
        yield
    for name in job.keys() & {"reads", "trace"}:
        (Path(folder) / f"{name}_{torch.distributed.get_rank()}.json").write_text(json.dumps(found))


def count_bytes(algorithm):
    """Keeps the bytes of this rank's tensors, by the parts of a plan."""
    parts = Counter()
    for policy in algorithm.policies.values():
        for name, parameter in policy.stage.named_parameters():
            head = name.startswith("heads.")
            parts["heads" if head else "weights"] += parameter.nbytes
            parts["heads" if head else "gradients"] += parameter.main_grad.nbytes if parameter.requires_grad else 0
        for shard in policy.optimizer.shards:
            state = [*shard.moments.values(), shard.master]
            size = sum(x.nbytes for x in state if x.data_ptr() != shard.values.data_ptr())
            parts["heads" if shard.weight.parts[0][0].startswith(("heads.", "score.")) else "optimizer"] += size
        parts["reference"] += sum(x.nbytes for x in policy._reference or ())
        parts["other models"] += sum(x.nbytes for x in policy._teacher.stage.parameters()) if policy._teacher else 0
    (algorithm.trainer.strategy.folder.path / f"bytes_{algorithm.global_rank}.json").write_text(json.dumps(parts))


def probe(algorithm, vocabulary, longest, completions):
    """Keeps the log-probs of `engines.ragged`, and greedy completions to its prompts."""
    batch = engines.ragged(vocabulary, longest)
    logprobs = algorithm.policy.score([batch])["logprobs"][batch.mask].tolist()
    greedy = engines.generate(
        algorithm.policy, [e.prompt for e in batch.episodes[::3]], Sampling(completions, temperature=0)
    )
    if algorithm.trainer.is_global_zero:
        found = {"logprobs": logprobs, "greedy": [completion.tokens.tolist() for completion in greedy]}
        (algorithm.trainer.strategy.folder.path / "probe.json").write_text(json.dumps(found))


def launch(jobs, devices, scratch, nodes=({},)):
    """`jobs` is a list of (job, folder), and `nodes` has the environment of each."""
    listing = Path(tempfile.mkdtemp(dir=scratch)) / "jobs.json"
    listing.write_text(json.dumps([(job, str(folder)) for job, folder in jobs]))
    command, log = [sys.executable, __file__, listing, str(devices)], listing.with_name("log")
    processes = [commands.start(command, log, NODES=str(len(nodes)), **env) for env in nodes]
    try:
        assert [process.wait() for process in processes] == [0] * len(nodes), log.read_text()[-4000:]
    finally:
        for process in processes:
            process.kill()


@contextmanager
def as_on_a_gpu():
    from interpreted import InterpretedKernels

    kernels = InterpretedKernels(torch.device("cpu"))
    with patch("nemo_rl.engine.kernels.on", lambda device: kernels):
        yield kernels


@contextmanager
def running_out(room):
    """From the second step on, the last rank runs out of memory halfway through too large a backward pass.

    `room` is in tokens, times one more than the layers whose activations are kept.
    """
    forward, learn, step = Stage.forward, nemo_rl.Algorithm._learn, [0]

    def fail(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def arm(layer, inputs, output):
        output.register_hook(fail)

    def limited(stage, micro_batch, chunk):
        kept = len(micro_batch.tokens) * (1 + max(0, len(stage.span) - micro_batch.recomputed_layers))
        short = torch.is_grad_enabled() and step[0] > 1 and stage.topology.world.last and kept > room
        with stage.decoder.layers[2].register_forward_hook(arm) if short else nullcontext():
            return forward(stage, micro_batch, chunk)

    def counted(algorithm, *arguments):
        step[0] = algorithm.step
        return learn(algorithm, *arguments)

    with (
        patch.object(Stage, "forward", limited if room else forward),
        patch.object(nemo_rl.Algorithm, "_learn", counted),
    ):
        yield


def tensors(files, prefix=""):
    return {name: files.read(name) for name in files.shapes if prefix in name}


def saved(folder, step, prefix=""):
    return tensors(Checkpoint(folder / "checkpoints" / f"step_{step}").tensors, prefix)


def gradients(folder):
    return tensors(TensorFiles(folder.glob("grads_*.safetensors")))


def metrics(folder):
    return tiny.read_jsonl(folder / "metrics.jsonl")


def results(folder):
    """The metrics without the timings, and without those that follow the layout."""
    return [
        {
            k: v
            for k, v in row.items()
            if not k.startswith(("time/", "batch/", "memory/", "rollout/decode_steps")) and "per_second" not in k
        }
        for row in metrics(folder)
    ]


def serve(listing, devices, env):
    os.environ |= env
    for job, folder in json.loads(Path(listing).read_text()):
        print(folder, flush=True)
        with as_on_a_gpu() if job.get("as_on_a_gpu") else running_out(job.get("room")):
            fit(job, folder, devices)


def fork_ranks(listing, devices):
    """With torchrun's variables. A fork saves each rank the ten seconds that importing the libraries takes."""
    import_module("nemo_rl.cli.job")
    gc.freeze()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(devices))

    def run_rank(rank):
        die_with_parent()
        serve(listing, devices, shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))

    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(rank,)) for rank in range(devices)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    if int(sys.argv[2]) == 1:
        serve(sys.argv[1], 1, {})
    else:
        fork_ranks(sys.argv[1], int(sys.argv[2]))
