"""What `outgrow plan` is asked about: a job, read without its weights, and the machines that would run it."""

import json
import math
import os
import re
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import outgrow as og
from outgrow import devices, system
from outgrow.comm.launch import threads_per_rank
from outgrow.errors import InputError
from outgrow.formats import open_weights
from outgrow.formats.quantised import check_scheme
from outgrow.formats.safetensors import main_dtype
from outgrow.llm.data.examples import sequences_of
from outgrow.llm.forecast import needs
from outgrow.llm.forecast.dry_run import hollow
from outgrow.llm.forecast.hardware import Hardware
from outgrow.llm.forecast.sharing import measure_sharing
from outgrow.llm.forecast.speeds import CPU, SpeedMeter, Speeds
from outgrow.llm.forecast.workload import Lengths, Workload, trace_workload
from outgrow.llm.models.hub import model_folder
from outgrow.llm.models.lora import tokenizer_source
from outgrow.llm.models.pretrained import load_config, load_encoder
from outgrow.llm.models.trainable import TrainableModel, choose_device, empty_trainable_model
from outgrow.llm.options import JobOptions
from outgrow.llm.tasks import TASKS
from outgrow.memory import MIB, format_size, parse_size, spill_folder, trim_heap
from outgrow.params import replace_data
from outgrow.planning.frozen import FileCodecs, codecs_of, usual_codecs
from outgrow.planning.plans import Plan

_SIZE = re.compile(r"(\d{1,6}(?:\.\d{1,6})?)([MBT])", re.IGNORECASE | re.ASCII)
_UNITS = {"M": 1e6, "B": 1e9, "T": 1e12}
# Data is read this far, which takes a few seconds.
_MOST_TOKENS = 1 << 20
# So many rows of it are kept for a moment, to find what they share.
_MOST_KEPT_ROWS = 4096
# What reading and tokenising data leaves in a process, for a plan that is given none.
_READING_BYTES = 24 * MIB

_GPUS_PER_MACHINE = 8
_USUAL_TFLOPS = 100.0
# GPUs of all sizes do about this many 16-bit operations in the time that a byte of their memory takes.
_GPU_FLOPS_PER_BYTE = 150
_GPU_CONTEXT_BYTES = 512 * MIB
_LAUNCHER_BYTES = 40 * MIB
_TORCHRUN_BYTES = 256 * MIB  # it imports PyTorch


class EmptyModel(NamedTuple):
    trainable: TrainableModel
    file_dtypes: dict[str, torch.dtype]
    file_codecs: FileCodecs


class JobSpec:
    """A job's model and data, and the size of a process that has read them. It serves all variants of the flags."""

    def __init__(self, options: JobOptions, notes: list[str]) -> None:
        self._config = load_config(options.model)
        # Building a model overwrites it.
        self._dtype = self._config.dtype if isinstance(self._config.dtype, torch.dtype) else torch.float32
        self._encoder = load_encoder(tokenizer_source(options), self._config, options.reading)
        rows: list[list[array[int]]] = []
        lengths, self.sequences = self._read(options, notes, rows)  # `sequences` is None if they were not counted
        self._models: dict[int | None, EmptyModel] = {}
        self._traces: dict[object, Workload] = {}
        self._workloads: dict[object, Workload] = {}
        trainable, dtypes, codecs = self.model(options)
        task = TASKS["dpo" if lengths.per_row > 1 else "sft"](options)
        sharing = measure_sharing(options, trainable.loss, len(rows), rows.__getitem__, trains=task.uses_dropout)
        self._lengths = replace(lengths, sharing=sharing)
        rows.clear()
        named = trainable.model.named_parameters()
        stored_dtype = main_dtype((dtypes[name], p.shape) for name, p in named if name in dtypes)
        self.source_dtype = torch.bfloat16 if codecs else stored_dtype  # What is quantised is exported in 16 bits.
        trim_heap()
        unread_bytes = _READING_BYTES if options.data is None else 0
        self.process_bytes = system.resident_bytes() + unread_bytes
        self.process_peak_bytes = system.peak_resident_bytes() + unread_bytes

    def model(self, options: JobOptions) -> EmptyModel:
        """The empty model, and how its weights are stored: by the files if those are at hand, else by the config."""
        if options.lora not in self._models:
            with og.empty():
                trainable = empty_trainable_model(options, self._config)
            for name, parameter in trainable.model.named_parameters():
                if "lora_" in name:  # A job's adapters have values, so the files need not hold them.
                    replace_data(parameter, hollow(parameter))
            dtypes = {name: self._dtype for name, _ in trainable.model.named_parameters() if "lora_" not in name}
            weights = None
            with suppress(InputError):
                weights = open_weights(model_folder(options.model))
            if weights is None:
                codecs = _configured_codecs(options.model, trainable.model)
            else:
                with weights:
                    dtypes = weights.dtypes(trainable.model)
                    codecs = codecs_of(weights.sources(trainable.model))
            self._models[options.lora] = EmptyModel(trainable, dtypes, codecs)
        for group in self._models[options.lora].trainable.optimizer.param_groups:
            group["state_bits"] = options.state_bits
        return self._models[options.lora]

    def workload(self, options: JobOptions, plan: Plan) -> Workload:
        limit = options.reading.seq_len or self._lengths.longest
        lengths = replace(self._lengths, longest=min(self._lengths.longest, limit), mean=min(self._lengths.mean, limit))
        trainable = self.model(options).trainable
        trace = (options.lora, options.tp, plan.precision, plan.device, plan.zero == 3, lengths)
        placed = (trace, options.master_bits, options.quantize)
        if trace not in self._traces:
            self._workloads[placed] = self._traces[trace] = trace_workload(trainable, plan, lengths)
        if placed not in self._workloads:
            self._workloads[placed] = self._traces[trace].placed(trainable.model, plan)
        return self._workloads[placed]

    def _read(
        self, options: JobOptions, notes: list[str], kept: "list[list[array[int]]]"
    ) -> tuple[Lengths, int | None]:
        """Adds the sequences of the first training rows to `kept`."""
        limit = self._encoder.seq_len
        if options.data is None:
            notes.append(f"Every sequence is taken to have {limit:,} tokens. Name the data for their real lengths.")
            return Lengths(longest=limit, mean=limit, per_row=2 if options.reading.task == "dpo" else 1), None
        longest = total = count = 0
        per_row = 1
        for sources in (options.data, options.eval) if isinstance(options.eval, Path) else (options.data,):
            for tokens in self._encoder.sequences(sources, options.reading, lambda _: None):
                longest = max(longest, tokens.length)
                total += tokens.length
                count += 1
                per_row = len(sequences_of(tokens))
                if sources is options.data and len(kept) < _MOST_KEPT_ROWS:
                    kept.append([array("i", sequence.input_ids) for sequence in sequences_of(tokens)])
                if total > _MOST_TOKENS:
                    read = f"The first {count:,} sequences were read."
                    notes.append(f"{read} The longest is taken to have {limit:,} tokens.")
                    return Lengths(longest=limit, mean=total / count, per_row=per_row), None
            if sources is options.data:
                training = count - int(count * options.eval if isinstance(options.eval, float) else 0)
        return Lengths(longest=longest, mean=total / count, per_row=per_row), training


def _configured_codecs(name: str, model: Any) -> FileCodecs:
    """Those that the config names, for a model whose weights are not at hand. `load_config` leaves that part out."""
    config = json.loads((model_folder(name) / "config.json").read_bytes())
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    return usual_codecs(model, check_scheme(name, settings)) if settings else {}


@contextmanager
def with_config(options: JobOptions, notes: list[str]) -> Iterator[JobOptions]:
    """Where the model is a plain size, such as 70B, gives it the config of a Llama with usual proportions."""
    size = None if os.path.lexists(options.model) else _SIZE.fullmatch(options.model)
    if size is None:
        yield options
        return
    parameters = float(size[1]) * _UNITS[size[2].upper()]
    if not 1e7 <= parameters <= 2e12:
        raise InputError(f"A model of {options.model} parameters is out of range. Name a size from 10M to 2T.")
    config = _llama(parameters)
    notes.append(f"The model is taken to be a Llama of {config.num_hidden_layers} layers, {config.hidden_size:,} wide.")
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        yield replace(options, model=folder)


def _llama(parameters: float) -> Any:
    # A layer has about 13 squares of its width in weights, and there are about 100 of width to a layer.
    hidden = 128 * max(1, round((parameters * 100 / 13) ** (1 / 3) / 128))
    hidden = hidden if hidden < 2048 else 1024 * round(hidden / 1024)
    heads = hidden // 128
    vocabulary = min(128_000, max(1000, int(parameters / 16 / hidden)))
    keys = min(heads, 8) if heads % 8 == 0 else heads
    body = parameters - 2 * vocabulary * hidden
    attention = 2 * hidden * 128 * (heads + keys)
    layers = max(1, round(body / (attention + 10.5 * hidden**2)))
    return transformers.AutoConfig.for_model(
        "llama",
        hidden_size=hidden,
        intermediate_size=8 * round((body / layers - attention) / (3 * hidden) / 8),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=keys,
        vocab_size=vocabulary,
        max_position_embeddings=1 << 20,
        dtype="bfloat16",
    )


class ClusterSpec:
    """Where a job would run: on this machine, which has `available_bytes` free, but for what `hardware` describes."""

    def __init__(
        self, options: JobOptions, hardware: Hardware, process_bytes: int, available_bytes: int, meter: SpeedMeter
    ) -> None:
        self.notes: list[str] = []
        gpus = devices.gpus()
        wants_gpu = options.device_memory is not None and options.device != "cpu"
        gpu_is_described = wants_gpu and (not gpus or bool(hardware.tflops))
        self.is_described = gpu_is_described or hardware.described
        local = options.nproc or options.tp
        if hardware.ranks is not None:
            local = options.nproc or min(hardware.ranks, _GPUS_PER_MACHINE if gpu_is_described or gpus else options.tp)
            if hardware.ranks % local:
                raise InputError(f"--ranks {hardware.ranks} does not fill machines of {local} ranks. Pass --nproc too.")
        self.ranks = hardware.ranks or local
        options.check_ranks(self.ranks)

        if gpu_is_described:
            self.device = torch.device(devices.GPU_TYPE)
            if not gpus:
                self.notes.append(
                    "This machine has no GPU. The plan is for one of the size that --device-memory gives."
                )
        elif not gpus and (options.device or "").startswith(devices.GPU_TYPE):
            raise InputError(f"--device is {options.device}, and there is no GPU. Describe one with --device-memory.")
        else:
            self.device = choose_device(options.device, 1 if hardware.ranks else local)
        self.precision: str = options.precision
        if self.precision == "auto":
            self.precision = "bf16" if gpu_is_described else devices.interface_for(self.device).fastest_precision()
        self.device_memory_bytes = needs.device_memory(options, self.device)

        # Of one rank, before the model.
        self.process_bytes = process_bytes + _GPU_CONTEXT_BYTES * devices.is_gpu(self.device)
        launcher_bytes = _TORCHRUN_BYTES if self.ranks > local else _LAUNCHER_BYTES * (local > 1)
        taken = launcher_bytes + local * self.process_bytes
        free = taken + int(needs.SAFE_SHARE * max(0, available_bytes + self.process_bytes - taken))
        self.safe_memory_bytes: float = free  # the largest budget that is safe on the machine
        if gpu_is_described or hardware.ranks is not None:
            self.safe_memory_bytes = math.inf
            given = parse_size(options.memory, "--memory") if options.memory else None
            if given is None:
                self.notes.append(
                    f"Each machine is taken to have this one's {format_size(free)} to spare. Pass --memory."
                )
        else:
            given = needs.given_memory(options)
            self.notes += needs.memory_remarks(options)
        machine_bytes = free if given is None else given
        self.memory = needs.Memory(machine_bytes=machine_bytes, launcher_bytes=launcher_bytes, local_ranks=local)

        self.disk = spill_folder(options.disk)
        self.disk_space_bytes = math.inf if hardware.ranks else None  # None for what this machine's disks have free
        if hardware.disk_space is not None:
            self.disk_space_bytes = parse_size(hardware.disk_space, "--disk-space")
        self.speeds = self._speeds(
            hardware, meter, gpu_is_described=gpu_is_described, in_int8=options.quantize == "int8"
        )

    def _speeds(self, hardware: Hardware, meter: SpeedMeter, *, gpu_is_described: bool, in_int8: bool) -> Speeds:
        def rate(flag: str, given: str | None, usual: str = "", what: str = "") -> int:
            if given is None:
                self.notes.append(f"{what} is taken to move {usual} a second. Pass {flag}.")
            if not (parsed := parse_size(given or usual, flag)):
                raise InputError(f"{flag} is 0. Pass what moves in a second, such as 2GB.")
            return parsed

        local = self.memory.local_ranks
        threads = torch.get_num_threads()
        device, precision = (CPU, "fp32") if gpu_is_described else (self.device, self.precision)
        try:
            if local > 1 and "OMP_NUM_THREADS" not in os.environ:
                torch.set_num_threads(threads_per_rank(local))
            speeds = meter.speeds(device, precision, self.disk, local)
            if in_int8 and not devices.is_gpu(self.device):
                speeds = replace(speeds, int8_matmul=meter.int8_matmul())
        finally:
            torch.set_num_threads(threads)
        if meter.busy:
            self.notes.append("Other programs were busy while speeds were measured, so the forecast may be too slow.")

        if hardware.tflops or gpu_is_described:
            speeds = replace(speeds, matmul=1e12 * (hardware.tflops or _USUAL_TFLOPS))
        if gpu_is_described:
            speeds = replace(speeds, device_memory=speeds.matmul / _GPU_FLOPS_PER_BYTE)
            if not hardware.tflops:
                self.notes.append(f"The GPU is taken to reach {_USUAL_TFLOPS:g} TFLOP/s. Pass --tflops.")
        if gpu_is_described or hardware.link_speed is not None:
            speeds = replace(speeds, link=rate("--link-speed", hardware.link_speed, "25GB", "The GPU's link"))
        if hardware.disk_speed is not None:
            each = rate("--disk-speed", hardware.disk_speed) / local
            speeds = replace(speeds, disk_read=each, disk_write=each)
        if self.ranks > local or hardware.network_speed is not None:
            network = rate("--network-speed", hardware.network_speed, "1.25GB", "The network")
            speeds = replace(speeds, network=network if self.ranks > local else math.inf)
        return speeds
