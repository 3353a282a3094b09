"""Builds the two extensions with ninja. Neither includes torch, so they serve every torch version.

Objects are kept under build/, and a later build compiles only the files that a change reaches.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CXX_FLAGS = ["-std=c++17", "-g0", "-fPIC", "-fvisibility=hidden", "-Ikernels"]
BINDING_FLAGS = ["-O1", f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
KERNEL_FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math"]
SHARED_FLAGS = (
    ["-bundle", "-Wl,-undefined,dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
)
NVCC_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Ikernels"]

# Box geometry must round alike on the CPU and the GPU, so in these files the compiler may not fuse
# a multiplication with an addition. kernels/geometry/box.h refuses to compile in any other file.
GEOMETRY_SOURCES = {
    "kernels/cpu/boxes/assign.cpp",
    "kernels/cpu/boxes/box_block.cpp",
    "kernels/cpu/boxes/iou.cpp",
    "kernels/cpu/boxes/nms.cpp",
    "kernels/cuda/kernels.cu",
}
CXX_EXACT_ROUNDING = ["-ffp-contract=off", "-DIVYOLO_EXACT_ROUNDING"]
NVCC_EXACT_ROUNDING = ["--fmad=false", "-DIVYOLO_EXACT_ROUNDING"]

# Code for sm_80 also runs on sm_86 and sm_89, but not on Jetson Orin, which is sm_87.
DEFAULT_GPUS = ["sm_75", "sm_80", "sm_87", "sm_90", "sm_100", "sm_120"]

NINJA_RULES = """\
rule compile
  command = $invocation -MD -MF $out.d -c $in -o $out
  description = compile $in
  depfile = $out.d
  deps = gcc
rule link
  command = $invocation $in -o $out
  description = link $out
"""


def find_sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path().glob(pattern))


def can_build(command: list[str], name: str, text: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(text)
        return subprocess.run([*command, name], cwd=folder, capture_output=True).returncode == 0


def find_ninja() -> str:
    """The ninja on PATH, or else that of the ``ninja`` package, whose folder may not be on it."""
    if program := shutil.which("ninja"):
        return program
    try:
        import ninja
    except ImportError:
        sys.exit("Building ivyolo's kernels needs ninja: pip install ninja")
    return str(Path(ninja.BIN_DIR, "ninja"))


def find_nvcc() -> str | None:
    wanted = os.environ.get("IVYOLO_CUDA")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
    nvcc = nvcc or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc and can_build([nvcc, "-c"], "probe.cu", "__global__ void probe() {}"):
        return nvcc
    if wanted == "1":
        sys.exit("IVYOLO_CUDA=1, but no nvcc that can compile a kernel is in CUDA_HOME or on PATH")
    return None


def architecture_flags(nvcc: str) -> list[str]:
    """For the GPUs in TORCH_CUDA_ARCH_LIST, or else for the default ones that this nvcc knows."""
    entries = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not entries:
        known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
        gpus = ",".join(gpu for gpu in DEFAULT_GPUS if gpu in known)
        # The kernels need nothing newer than sm_75, so one PTX is assembled for every GPU. It is
        # included too, and the driver compiles it for any GPU that is not listed.
        return [f"-gencode=arch=compute_75,code=[{gpus},compute_75]"]
    flags = []
    for entry in entries:
        number = entry.removesuffix("+PTX").replace(".", "")
        if not number[:1].isdigit():
            sys.exit(f"TORCH_CUDA_ARCH_LIST: write {entry!r} as a number, such as 8.6 or 9.0+PTX")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if entry.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def ninja_step(rule: str, output: str, inputs: list[str], command: list[str]) -> str:
    invocation = shlex.join(command).replace("$", "$$")
    return f"build {output}: {rule} {' '.join(inputs)}\n  invocation = {invocation}\n"


class NinjaBuild(build_ext):
    """Compiles the files of both extensions side by side, and lets nvcc link its own."""

    def build_extensions(self) -> None:
        probe = [*self.compiler.compiler_cxx, "-fopenmp"]
        has_openmp = can_build(probe, "probe.cpp", "#include <omp.h>\nint main() {}")
        self.openmp = ["-fopenmp"] if has_openmp and sys.platform == "linux" else []

        # Not self.build_temp, which is a new folder for each editable install.
        folder = f"build/ninja-{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
        steps = [f"builddir = {folder}\n", NINJA_RULES]
        for extension in self.extensions:
            objects = [f"{folder}/{source}.o" for source in extension.sources]
            for source, output in zip(extension.sources, objects, strict=True):
                steps.append(ninja_step("compile", output, [source], self.compile_command(source)))
            library = f"{folder}/{extension.name}.so"
            steps.append(ninja_step("link", library, objects, self.link_command(extension)))
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "build.ninja").write_text("".join(steps))

        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        if subprocess.run([find_ninja(), "-f", f"{folder}/build.ninja", "-j", jobs]).returncode:
            sys.exit("ivyolo's kernels did not compile: the compiler's message is above")
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # a running process may have the old file mapped
            shutil.copy(f"{folder}/{extension.name}.so", target)

    def compile_command(self, source: str) -> list[str]:
        is_geometry = source in GEOMETRY_SOURCES
        if source.endswith(".cu"):
            rounding = NVCC_EXACT_ROUNDING if is_geometry else []
            return [nvcc, *NVCC_FLAGS, *rounding, *architecture_flags(nvcc)]
        compiler = [*self.compiler.compiler_cxx, *CXX_FLAGS]
        if source.startswith("csrc/"):
            return [*compiler, *BINDING_FLAGS]
        rounding = CXX_EXACT_ROUNDING if is_geometry else ["-ffp-contract=fast"]
        return [*compiler, *KERNEL_FLAGS, *rounding, *self.openmp]

    def link_command(self, extension: Extension) -> list[str]:
        if extension.name == "ivyolo._cuda":
            return [nvcc, "-shared"]
        extra = shlex.split(os.environ.get("LDFLAGS", ""))
        return [*self.compiler.compiler_cxx, *SHARED_FLAGS, *self.openmp, *extra]


nvcc = None
extensions = []
if os.environ.get("IVYOLO_KERNELS") != "0":
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")
    if not shutil.which(compiler[0]):
        sys.exit(
            f"No C++ compiler ({compiler[0]}). Install one, or set IVYOLO_KERNELS=0 to install"
            " without the kernels and run on the slower reference ops."
        )
    cuda_sources = ["kernels/cuda/kernels.cu", "csrc/cuda.cpp"]
    cpu_sources = find_sources("csrc/*.cpp", "kernels/cpu/**/*.cpp")
    cpu_sources.remove("csrc/cuda.cpp")
    if nvcc := find_nvcc():
        extensions.append(Extension("ivyolo._cuda", cuda_sources))
    extensions.append(Extension("ivyolo._cpu", cpu_sources))
setup(
    ext_modules=extensions,
    cmdclass={"build_ext": NinjaBuild},
    options={"build_ext": {"force": True}},  # ninja decides what is out of date
)
