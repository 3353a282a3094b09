"""Builds the two extensions. Neither includes torch, so one build serves every torch version."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

INCLUDES = ["-Ikernels", f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden"]
KERNEL = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
# Box geometry must round alike on the CPU and the GPU, so neither may fuse multiply-adds itself.
GEOMETRY = ["-ffp-contract=off"]
NVCC = ["-std=c++17", "-O3", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
# Code for x.y also runs on later x.*, and the driver compiles the PTX for anything newer.
ARCHITECTURES = "7.5 8.0 9.0+PTX"


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path().glob(pattern))


def can_build(command: list[str], name: str, text: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(text)
        return subprocess.run([*command, name], cwd=folder, capture_output=True).returncode == 0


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


def architecture_flags() -> list[str]:
    flags = []
    for entry in (
        (os.environ.get("TORCH_CUDA_ARCH_LIST") or ARCHITECTURES).replace(";", " ").split()
    ):
        number = entry.removesuffix("+PTX").replace(".", "")
        if not number[0].isdigit():
            sys.exit(f"TORCH_CUDA_ARCH_LIST: write {entry!r} as a number, such as 8.6 or 9.0+PTX")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if entry.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


class Build(build_ext):
    """Compiles the files of both extensions side by side, and lets nvcc link its own."""

    def build_extensions(self) -> None:
        cxx = self.compiler.compiler_cxx
        has_openmp = can_build([*cxx, "-fopenmp"], "probe.cpp", "#include <omp.h>\nint main() {}")
        openmp = ["-fopenmp"] if has_openmp and sys.platform == "linux" else []

        def compile_file(source: str) -> str:
            output = Path(self.build_temp, f"{source}.o")
            output.parent.mkdir(parents=True, exist_ok=True)
            if source.endswith(".cu"):
                command = [nvcc, *NVCC, *architecture_flags()]
            elif source.startswith("csrc"):
                command = [*cxx, *COMMON, "-O1"]
            else:
                rounding = GEOMETRY if Path(source).parent.name == "boxes" else []
                command = [*cxx, *COMMON, *KERNEL, *rounding, *openmp]
            subprocess.run([*command, *INCLUDES, "-c", source, "-o", output], check=True)
            return str(output)

        files = [source for extension in self.extensions for source in extension.sources]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = dict(zip(files, pool.map(compile_file, files), strict=True))
        for extension in self.extensions:
            target = self.get_ext_fullpath(extension.name)
            own = [objects[source] for source in extension.sources]
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            if extension.name.endswith("_cuda"):
                subprocess.run([nvcc, "-shared", *own, "-o", target], check=True)
            else:
                self.compiler.link_shared_object(
                    own, target, extra_postargs=openmp, target_lang="c++"
                )


nvcc, extensions = None, []
if os.environ.get("IVYOLO_KERNELS") != "0":
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")
    if not shutil.which(compiler[0]):
        sys.exit(
            f"No C++ compiler ({compiler[0]}). Install one, or set IVYOLO_KERNELS=0 to install"
            " without the kernels and run on the slower reference ops."
        )
    nvcc = find_nvcc()
    extensions.append(Extension("ivyolo._cpu", sources("csrc/cpu.cpp", "kernels/cpu/**/*.cpp")))
if nvcc:
    extensions.insert(0, Extension("ivyolo._cuda", ["kernels/cuda/kernels.cu", "csrc/cuda.cpp"]))
setup(ext_modules=extensions, cmdclass={"build_ext": Build}, options={"build_ext": {"force": True}})
