"""The packages and the compiled modules. pyproject.toml cannot ask what kind of Python it is building for."""

import sysconfig
from glob import glob

from setuptools import Extension, find_packages, setup


def compiled(name):
    """Without a C compiler the install goes on, and plain code does the module's work."""
    return Extension(
        f"shardwin.native.{name}",
        [f"shardwin/native/{name}.c"],
        depends=glob("shardwin/native/*.h"),
        extra_compile_args=["-O3", "-ffp-contract=off"],  # A fused multiply-add rounds unlike NumPy.
        py_limited_api=True,
        optional=True,
    )


# Users call their own scripts ingest.py, so ours is installed inside the package.
layout = {
    "package_dir": {"shardwin": "shardwin", "shardwin.ingest": "ingest"},
    "packages": [
        *find_packages(include=["shardwin*"]),
        *(f"shardwin.{name}" for name in find_packages(include=["ingest*"])),
    ],
}
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup(**layout)  # The modules are written for the stable ABI, which free-threaded Python lacks.
else:
    setup(
        ext_modules=[compiled("_engine"), compiled("_moments")],
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
        **layout,
    )
