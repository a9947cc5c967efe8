"""Where `outgrow plan` takes a job to run: on this machine, but for what the user has described."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from outgrow import system
from outgrow.comm.launch import threads_per_rank
from outgrow.devices.upcast import fastest_precision
from outgrow.errors import InputError
from outgrow.llm.forecast import needs
from outgrow.llm.forecast.hardware import Hardware
from outgrow.llm.forecast.speeds import Gauge, Speeds
from outgrow.llm.models.trainable import choose_device
from outgrow.llm.options import Options
from outgrow.memory import MIB, format_size, parse_size, spill_folder

_GPUS_PER_MACHINE = 8
_USUAL_TFLOPS, _USUAL_LINK, _USUAL_NETWORK = 100.0, "25GB", "1.25GB"
# GPUs of all sizes do about this many 16-bit operations in the time that a byte of their memory takes.
_GPU_FLOPS_PER_BYTE = 150
_CUDA_CONTEXT_BYTES = 512 * MIB
# Ours, and torchrun, which imports PyTorch.
_LAUNCHER_BYTES, _TORCHRUN_BYTES = 40 * MIB, 256 * MIB


@dataclass(frozen=True, kw_only=True)
class Site:
    device: torch.device
    precision: str
    ranks: int
    memory: needs.Memory
    free_memory_bytes: float
    """The largest budget that is safe on the machine."""
    device_memory_bytes: int | None
    process_bytes: int
    """Of one rank, before the model."""
    disk: Path
    disk_space_bytes: float | None
    """None for what this machine's disks have free."""
    speeds: Speeds
    estimate: bool
    notes: tuple[str, ...]


class Sites:
    """Looks at this machine once, for all the variants of a job."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self._free_bytes = hardware, system.available_bytes()
        self._gauges: dict[int, Gauge] = {}

    def site(self, options: Options, process_bytes: int) -> Site:
        hardware, notes = self._hardware, []
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        imagined = options.device_memory is not None and options.device != "cpu" and (not gpus or bool(hardware.tflops))
        local = options.nproc or options.tp
        if hardware.ranks is not None:
            local = options.nproc or min(hardware.ranks, _GPUS_PER_MACHINE if imagined or gpus else options.tp)
            if hardware.ranks % local:
                raise InputError(f"--ranks {hardware.ranks} does not fill machines of {local} ranks. Pass --nproc too.")
        options.check_ranks(ranks := hardware.ranks or local)
        if not gpus and not imagined and (options.device or "").startswith("cuda"):
            raise InputError(f"--device is {options.device}, and there is no GPU. Describe one with --device-memory.")
        device = torch.device("cuda") if imagined else choose_device(options.device, 1 if hardware.ranks else local)
        if imagined and not gpus:
            notes.append("This machine has no GPU. The plan is for one of the size that --device-memory gives.")
        precision: str = options.precision
        if precision == "auto":
            precision = "bf16" if imagined else fastest_precision(device)
        process_bytes += _CUDA_CONTEXT_BYTES * (device.type == "cuda")

        launcher = _TORCHRUN_BYTES if ranks > local else _LAUNCHER_BYTES * (local > 1)
        processes = launcher + local * process_bytes
        free = processes + int(needs.SAFE_SHARE * max(0, self._free_bytes + process_bytes - processes))
        elsewhere = imagined or hardware.ranks is not None
        given = parse_size(options.memory, "--memory") if options.memory and elsewhere else needs.given_memory(options)
        if elsewhere and given is None:
            notes.append(f"Each machine is taken to have this one's {format_size(free)} to spare. Pass --memory.")
        space = math.inf if hardware.ranks is not None else None
        if hardware.disk_space is not None:
            space = parse_size(hardware.disk_space, "--disk-space")
        disk = spill_folder(options.disk)
        speeds = self._speeds(device, precision, disk, ranks, local, notes, imagined=imagined)
        return Site(
            device=device,
            precision=precision,
            ranks=ranks,
            memory=needs.Memory(
                machine_bytes=free if given is None else given, launcher_bytes=launcher, local_ranks=local
            ),
            free_memory_bytes=math.inf if elsewhere else free,
            device_memory_bytes=needs.device_memory(options, device),
            process_bytes=process_bytes,
            disk=disk,
            disk_space_bytes=space,
            speeds=speeds,
            estimate=imagined or hardware.described,
            notes=tuple(notes),
        )

    def _speeds(
        self,
        device: torch.device,
        precision: str,
        disk: Path,
        ranks: int,
        local: int,
        notes: list[str],
        *,
        imagined: bool,
    ) -> Speeds:
        hardware, cpu = self._hardware, torch.device("cpu")
        threads = torch.get_num_threads() if local == 1 or "OMP_NUM_THREADS" in os.environ else threads_per_rank(local)
        gauge = self._gauges.setdefault(threads, Gauge(threads))

        def rate(name: str, given: str | None, usual: str, what: str) -> int:
            if given is None:
                notes.append(f"{what} is taken to move {usual} a second. Pass {name}.")
            if not (parsed := parse_size(given or usual, name)):
                raise InputError(f"{name} is 0. Pass what moves in a second, such as 2GB.")
            return parsed

        speeds = gauge.speeds(cpu, "fp32", disk, local) if imagined else gauge.speeds(device, precision, disk, local)
        if hardware.tflops or imagined:
            speeds = replace(speeds, matmul=1e12 * (hardware.tflops or _USUAL_TFLOPS))
        if imagined:
            speeds = replace(speeds, device_memory=speeds.matmul / _GPU_FLOPS_PER_BYTE)
            if not hardware.tflops:
                notes.append(f"The GPU is taken to reach {_USUAL_TFLOPS:g} TFLOP/s. Pass --tflops.")
        if imagined or hardware.link_speed is not None:
            speeds = replace(speeds, link=rate("--link-speed", hardware.link_speed, _USUAL_LINK, "The GPU's link"))
        if hardware.disk_speed is not None:
            each = rate("--disk-speed", hardware.disk_speed, "", "") / local
            speeds = replace(speeds, disk_read=each, disk_write=each)
        if ranks > local or hardware.network_speed is not None:
            network = rate("--network-speed", hardware.network_speed, _USUAL_NETWORK, "The network")
            speeds = replace(speeds, network=network if ranks > local else math.inf)
        if gauge.busy:
            notes.append("Other programs were busy while speeds were measured. `outgrow doctor` measures afresh.")
        return speeds
