"""Give Hydra a config source that checks each of hookreg's and the user's files as it is read."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import hookreg.hooks
from hookreg._internal.private_names import missing_name, private
from hookreg.config.defaults_lists import check_defaults
from hookreg.config.empty_files import note_empty_file
from hookreg.config.files import read_config_text
from hookreg.config.interpolations import check_interpolations, put
from hookreg.core.errors import ConfigError

if TYPE_CHECKING:
    from hydra._internal.core_plugins.file_config_source import FileConfigSource
else:
    FileConfigSource = private("hydra._internal.core_plugins.file_config_source.FileConfigSource")

# conf/ is inside the package once that is installed, and beside the package in a checkout.
_PACKAGE = Path(hookreg.hooks.__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_GLOBAL = "# @package _global_"
CONFIG_DIR_PROVIDER = "config-dir"
# A user's file cannot have one of these names. It may replace any other built-in option, so that
# adding an option to hookreg breaks nobody's config folder.
_RESERVED_FILES = {"hookreg"} | {
    f"{group}/{option}"
    for group, options in {
        "AMP": "fp32 bf16 fp16",
        "DATA": "custom digits fashion_mnist image_folder",
        "DDP": "default find_unused",
        "HOOKS": "debug early_stopping",
        "LOSS": "cross_entropy custom",
        "MODEL": "convnet custom mlp",
        "OPTIMIZER": "adamw custom scaled_adam sgd",
        "OPTIMIZER/lr_schedule": "constant cosine custom linear multistep",
        "experiment": "fashion_mnist",
    }.items()
    for option in options.split()
}


def file_meant(folder: str, config_path: str) -> Path:
    """Return the file for `config_path`, even if its extension is .yml or in capitals."""
    stem = config_path.removesuffix(".yaml").removesuffix(".yml")
    paths = [Path(folder, f"{stem}.{ending}") for ending in ("yaml", "YAML", "yml", "YML")]
    return next((path for path in paths if path.is_file()), paths[0])


class CheckedFiles(FileConfigSource):
    """This config source reads files as Hydra's own does, and checks each one."""

    @staticmethod
    def scheme() -> str:
        return "hookreg"

    def is_config(self, config_path: str) -> bool:
        return file_meant(self.path, config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        path = file_meant(self.path, config_path)
        if path.suffix.lower() == ".yml":
            raise ConfigError(f"{path}: Hydra reads only files that end in .yaml. Rename it.")
        name = config_path.removesuffix(".yaml")
        is_reserved = self.provider == CONFIG_DIR_PROVIDER and name in _RESERVED_FILES
        if is_reserved and not (CONF / f"{name}.yaml").samefile(path):
            raise ConfigError(
                f"{path} is shadowed by the built-in file of the same name. Rename it."
            )
        if not hasattr(self, "_get_header_dict"):
            raise missing_name("hydra.plugins.config_source.ConfigSource._get_header_dict")
        try:
            text = read_config_text(path)
            header = self._get_header_dict(text)
            config = OmegaConf.load(io.StringIO(text))
        except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
            raise ConfigError(
                f"{path} is not a valid config: {_without_stream_name(error)}"
            ) from None
        content = OmegaConf.to_container(config)
        assert isinstance(content, dict)
        package = header["package"] or config_path.rpartition("/")[0].replace("/", ".")
        try:
            check_defaults(content.get("defaults", []))
            # Check each file now, because merging files resolves the values that they share.
            check_interpolations(
                content if package in ("", "_global_") else put({}, package, content)
            )
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        if config_path.startswith("experiment/") and header["package"] is None:
            if set(config) - {"defaults"}:
                raise ConfigError(f"{path}: an experiment's first line must be {_GLOBAL!r}.")
            header["package"] = "_global_"  # it sets no key, so the header would change nothing
        is_empty = content in ({}, {"defaults": []}, {"defaults": ["_self_"]})
        if is_empty and not path.resolve().is_relative_to(CONF):
            note_empty_file(path)
        return ConfigResult(self.provider, self.full_path(), config, header)


def _without_stream_name(error: Exception) -> str:
    return str(error).replace('in "<unicode string>", ', "").replace('in "<file>", ', "")
