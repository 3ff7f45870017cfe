"""Train the model in model.py on the arrays in data/. Running it again resumes.

    python train.py
    accelerate launch train.py
    torchrun --nproc-per-node 2 train.py

Progress is printed as one JSON object per line. Ctrl+C, SIGTERM or a file named STOP
in this directory saves the state and stops.
"""

import csv
import json
import math
import os
import signal
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator, DistributedDataParallelKwargs
from filelock import FileLock
from model import build_model
from safetensors.torch import load_file, save_file

# Settings
OPTIMIZER = "adam"
LEARNING_RATE = 0.001
WEIGHT_DECAY = 0.0
SCHEDULE = "constant"
WARMUP_EPOCHS = 0.0
BATCH_SIZE = 32
EPOCHS = 30
EARLY_STOPPING_EPOCHS = None
SEED = 0
INPUTS = []
TARGETS = []
CHECKPOINT_METADATA = {}
# End of settings

DIRECTORY = Path(__file__).resolve().parent
REPORT_INTERVAL_SECONDS = 0.2
REGRESSION_LOSSES = {"mse": F.mse_loss, "mae": F.l1_loss, "huber": F.huber_loss}


def compute_loss(output, expected, target):
    """Return the mean loss of one output, and its accuracy or mean absolute error."""
    if target["loss"] in REGRESSION_LOSSES:
        loss = REGRESSION_LOSSES[target["loss"]](output, expected)
        return loss, F.l1_loss(output.detach(), expected)
    # The losses take logits. An output that is still a probability is converted back.
    if target["loss"] == "binary_cross_entropy":
        logits = output.logit(1e-7) if target["is_probability"] else output
        loss = F.binary_cross_entropy_with_logits(logits, expected)
        if target["metric"] == "mae":
            return loss, F.l1_loss(logits.detach().sigmoid(), expected)
        return loss, ((logits > 0) == (expected > 0.5)).float().mean()
    logits = output.clamp_min(1e-37).log() if target["is_probability"] else output
    logits = logits.flatten(0, -2)
    if expected.is_floating_point():
        expected = expected.flatten(0, -2)
        classes = expected.argmax(-1)
    else:
        expected = classes = expected.flatten()
    accuracy = (logits.argmax(-1) == classes).float().mean()
    return F.cross_entropy(logits, expected), accuracy


def create_optimizer(parameters):
    options = {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY}
    if OPTIMIZER == "sgd":
        return torch.optim.SGD(parameters, momentum=0.9, **options)
    if OPTIMIZER == "rmsprop":
        return torch.optim.RMSprop(parameters, alpha=0.9, **options)
    optimizer_class = torch.optim.AdamW if OPTIMIZER == "adamw" else torch.optim.Adam
    return optimizer_class(parameters, fused=True, **options)


def get_learning_rate(step, steps_per_epoch):
    warmup_steps = WARMUP_EPOCHS * steps_per_epoch
    if step < warmup_steps:
        return LEARNING_RATE * min((step + 1) / warmup_steps, 1)
    fraction = (step - warmup_steps) / (EPOCHS * steps_per_epoch - warmup_steps)
    cosine = (1 + math.cos(math.pi * fraction)) / 2
    factors = {"constant": 1, "linear": 1 - fraction, "cosine": cosine}
    return LEARNING_RATE * factors[SCHEDULE]


def split_batches(rows, process_count):
    """Split `rows` evenly, so that no batch is too small for batch normalization."""
    batch_count = math.ceil(len(rows) / BATCH_SIZE)
    minimum_size = process_count * min(BATCH_SIZE, 2)
    return np.array_split(rows, max(min(batch_count, len(rows) // minimum_size), 1))


@contextmanager
def replace_atomically(name):
    """Yield a temporary path, which then replaces the file `name`."""
    temporary_path = DIRECTORY / f".{name}.tmp"
    yield temporary_path
    with temporary_path.open("rb+") as stream:
        os.fsync(stream.fileno())
    temporary_path.replace(DIRECTORY / name)


def load_array(name):
    return np.asarray(np.load(DIRECTORY / "data" / name, mmap_mode="r"))


class Trainer:
    """The model, the data and the position of one run."""

    def __init__(self, accelerator):
        self.accelerator = accelerator
        self.arrays = [load_array(item["file"]) for item in (*INPUTS, *TARGETS)]
        self.dtypes = [getattr(torch, item["dtype"]) for item in (*INPUTS, *TARGETS)]
        self.training_rows = load_array("training_rows.npy")
        self.validation_rows = load_array("validation_rows.npy")
        self.metric_names = ["loss"] + [
            f"{target['name']}_{target['metric']}" if TARGETS[1:] else target["metric"]
            for target in TARGETS
        ]
        self.model = build_model()
        initial = load_file(DIRECTORY / "initial.safetensors")
        unused = self.model.load_state_dict(initial, strict=False).unexpected_keys
        self.unused_weights = {key: initial[key] for key in unused}
        self.model.to(accelerator.device)
        optimizer = create_optimizer(
            [weight for weight in self.model.parameters() if weight.requires_grad]
        )
        self.step, self.history = 0, []
        self.totals = np.zeros(len(self.metric_names))  # Sums over this epoch's rows.
        if (DIRECTORY / "state.pt").exists():
            state = torch.load(DIRECTORY / "state.pt", "cpu", weights_only=True)
            self.model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            self.step, self.history = state["step"], state["history"]
            self.totals = np.array(state["totals"])
        self.parallel_model, self.optimizer = accelerator.prepare(self.model, optimizer)
        self.is_interrupted = False
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self.request_stop)

    def request_stop(self, *_):
        self.is_interrupted = True

    def report_event(self, event, **values):
        if self.accelerator.is_main_process:
            print(json.dumps({"event": event, **values}), flush=True)

    def get_shard(self, rows):
        return rows[self.accelerator.process_index :: self.accelerator.num_processes]

    def sum_across_processes(self, values):
        if self.accelerator.num_processes == 1:
            return np.array(values)
        tensor = torch.tensor(values, device=self.accelerator.device)
        return self.accelerator.reduce(tensor.float(), "sum").cpu().double().numpy()

    def compute_batch(self, model, rows):
        """Return the loss of `rows`, and the sum of each metric over them."""
        tensors = [
            torch.from_numpy(array[rows]).to(self.accelerator.device, dtype)
            for array, dtype in zip(self.arrays, self.dtypes, strict=True)
        ]
        outputs = model(*tensors[: len(INPUTS)])
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        has_regularizers = hasattr(self.model, "compute_penalty")
        loss, metrics = self.model.compute_penalty() if has_regularizers else 0, []
        for output, expected, target in zip(
            outputs, tensors[len(INPUTS) :], TARGETS, strict=True
        ):
            output_loss, metric = compute_loss(output, expected, target)
            loss = loss + target["weight"] * output_loss
            metrics.append(metric)
        return loss, [value.item() * len(rows) for value in (loss, *metrics)]

    def train_epoch(self, epoch):
        """Train the rest of `epoch`. Return False if a stop was requested."""
        process_count = self.accelerator.num_processes
        rows = np.random.default_rng([SEED, epoch]).permutation(self.training_rows)
        batches = split_batches(rows, process_count)
        self.parallel_model.train()
        # torch.manual_seed also seeds the GPUs, but is slow where there are none.
        is_on_cpu = self.accelerator.device.type == "cpu"
        set_seed = (
            torch.default_generator.manual_seed if is_on_cpu else torch.manual_seed
        )
        report_time = 0
        for batch in batches[self.step :]:
            step = epoch * len(batches) + self.step
            # Seeding each step makes a resumed run equal to an uninterrupted one.
            set_seed(hash((SEED, step, self.accelerator.process_index)))
            shard = self.get_shard(batch)
            loss, sums = self.compute_batch(self.parallel_model, shard)
            is_stopping = self.is_interrupted or (DIRECTORY / "STOP").exists()
            *sums, stop_count = self.sum_across_processes([*sums, float(is_stopping)])
            if not math.isfinite(sums[0]):
                raise FloatingPointError(
                    f"The loss is {sums[0]} at step {step + 1} (epoch {epoch + 1})."
                )
            self.accelerator.backward(loss * (len(shard) * process_count / len(batch)))
            for group in self.optimizer.param_groups:
                group["lr"] = get_learning_rate(step, len(batches))
            self.optimizer.step()
            self.optimizer.zero_grad()
            if hasattr(self.model, "apply_constraints"):
                self.model.apply_constraints()
            self.step += 1
            self.totals += sums
            if time.monotonic() > report_time:
                report_time = time.monotonic() + REPORT_INTERVAL_SECONDS
                self.report_event(
                    "step",
                    epoch=epoch + 1,
                    step=step + 1,
                    step_count=EPOCHS * len(batches),
                    metrics={"loss": sums[0] / len(batch)},
                )
            if stop_count:
                return False
        return True

    @torch.no_grad()
    def validate_model(self):
        self.model.eval()
        totals = np.zeros(len(self.metric_names))
        rows = self.get_shard(self.validation_rows)
        for start in range(0, len(rows), 4 * BATCH_SIZE):
            batch = rows[start : start + 4 * BATCH_SIZE]
            totals += self.compute_batch(self.model, batch)[1]
        return self.sum_across_processes(totals.tolist()) / len(self.validation_rows)

    def finish_epoch(self, epoch):
        """Record the metrics of `epoch`, and write the checkpoints."""
        means = self.totals / len(self.training_rows)
        row = dict(zip(self.metric_names, means.tolist(), strict=True))
        if len(self.validation_rows):
            names = [f"val_{name}" for name in self.metric_names]
            row |= dict(zip(names, self.validate_model().tolist(), strict=True))
        if not math.isfinite(loss := row.get("val_loss", 0)):
            raise FloatingPointError(
                f"The validation loss is {loss} after step {(epoch + 1) * self.step} "
                f"(epoch {epoch + 1})."
            )
        self.history.append({"epoch": epoch + 1, **row})
        self.step, self.totals = 0, np.zeros_like(self.totals)
        if self.count_epochs_since_best() == 0:
            self.save_weights("best.safetensors")
        self.save_state()
        self.report_event("epoch", epoch=epoch + 1, metrics=row)

    def count_epochs_since_best(self):
        losses = [row.get("val_loss", row["loss"]) for row in self.history]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    def save_weights(self, name):
        if self.accelerator.is_main_process:
            weights = {
                key: value.cpu().clone(memory_format=torch.contiguous_format)
                for key, value in self.model.state_dict().items()
                if key != "_haibal_as_drawn"  # CHECKPOINT_METADATA has this marker.
            }
            with replace_atomically(name) as path:
                save_file(weights | self.unused_weights, path, CHECKPOINT_METADATA)

    def save_state(self):
        """Write the last weights, the metrics, and then the state to resume from."""
        if not self.accelerator.is_main_process:
            return
        self.save_weights("last.safetensors")
        if self.history:
            with (
                replace_atomically("metrics.csv") as path,
                path.open("w", encoding="utf-8", newline="") as stream,
            ):
                writer = csv.DictWriter(stream, list(self.history[0]))
                writer.writeheader()
                writer.writerows(self.history)
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "step": self.step,
            "history": self.history,
            "totals": self.totals.tolist(),
        }
        with replace_atomically("state.pt") as path:
            torch.save(state, path)

    def train_model(self):
        """Train the remaining epochs. Return "finished" or "stopped"."""
        for epoch in range(len(self.history), EPOCHS):
            if self.count_epochs_since_best() >= (EARLY_STOPPING_EPOCHS or math.inf):
                break
            if not self.train_epoch(epoch):
                self.save_state()
                return "stopped"
            self.finish_epoch(epoch)
        return "finished"


def main():
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    is_main_process = accelerator.is_main_process
    with FileLock(DIRECTORY / ".lock", 10) if is_main_process else nullcontext():
        if is_main_process:
            (DIRECTORY / "status.json").unlink(missing_ok=True)
        trainer = Trainer(accelerator)
        try:
            outcome = {"status": trainer.train_model(), "message": ""}
        except FloatingPointError as error:
            hint = "Reduce the learning rate, or normalize the data."
            outcome = {"status": "failed", "message": f"{error} {hint}"}
        if is_main_process:
            (DIRECTORY / "STOP").unlink(missing_ok=True)
            with replace_atomically("status.json") as path:
                path.write_text(json.dumps(outcome))
    accelerator.end_training()
    sys.exit(outcome["message"] or 0)


if __name__ == "__main__":
    main()
