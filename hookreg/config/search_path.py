"""Where Hydra finds hookreg's groups, and how it reads the user's."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import hookreg.hooks
from hookreg.config.files import read_config_text
from hookreg.config.schema import default_tree
from hookreg.config.versions import register_resolver
from hookreg.core.errors import ConfigError

# Inside the package once it is installed, and beside it in a checkout.
_PACKAGE = Path(hookreg.hooks.__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_GLOBAL = "# @package _global_"
_CONFIG_DIR_PROVIDER = "config-dir"
# A user's file cannot have one of these names. It takes the place of any other built-in option,
# because it may be older than that one.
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
_config_dir: ContextVar[Path | None] = ContextVar("config_dir", default=None)


@contextmanager
def searching(config_dir: str | Path | None) -> Iterator[None]:
    """Add the user's folder to every search path that is made inside."""
    folder = None if config_dir is None else Path(config_dir).expanduser().absolute()
    if folder is not None and not folder.is_dir():
        raise ConfigError(f"The config folder {folder} does not exist.")
    token = _config_dir.set(folder)
    try:
        yield
    finally:
        _config_dir.reset(token)


def group_options(group: str) -> set[str]:
    folders = filter(None, (CONF, _config_dir.get()))
    return {path.stem for folder in folders for path in (folder / group).glob("*.yaml")}


class HookregSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for element in search_path.get_path():
            folder = (element.path or "").removeprefix("file://")
            if element.provider == "main" and "://" not in folder:
                element.path = f"hookreg://{folder}"
        if (config_dir := _config_dir.get()) is not None:
            search_path.append(_CONFIG_DIR_PROVIDER, f"hookreg://{config_dir}")
        search_path.append("hookreg", f"hookreg://{CONF}")


class CheckedFiles(FileConfigSource):
    """Hydra's file source, with each file checked as it is read."""

    @staticmethod
    def scheme() -> str:
        return "hookreg"

    def _file(self, config_path: str) -> Path:
        """The file that was meant, even if it ends in .yml."""
        stem = config_path.removesuffix(".yaml").removesuffix(".yml")
        right, wrong = Path(self.path, f"{stem}.yaml"), Path(self.path, f"{stem}.yml")
        return wrong if wrong.is_file() and not right.is_file() else right

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        if path.suffix == ".yml":
            raise ConfigError(f"{path}: Hydra reads only files that end in .yaml. Rename it.")
        built_in = CONF / config_path.removesuffix(".yaml")
        built_in = built_in.with_name(f"{built_in.name}.yaml")
        if (
            self.provider == _CONFIG_DIR_PROVIDER
            and config_path.removesuffix(".yaml") in _RESERVED_FILES
            and not built_in.samefile(path)
        ):
            raise ConfigError(
                f"{path} is shadowed by the built-in file of the same name. Rename it."
            )
        try:
            text = read_config_text(path)
            header = self._get_header_dict(text)
            config = OmegaConf.load(io.StringIO(text))
        except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
            raise ConfigError(
                f"{path} is not a valid config: {_without_stream_name(error)}"
            ) from None
        if config_path.startswith("experiment/") and header["package"] is None:
            if set(config) - {"defaults"}:
                raise ConfigError(f"{path}: an experiment's first line must be {_GLOBAL!r}.")
            header["package"] = "_global_"  # it sets no key, so the header would change nothing
        return ConfigResult(self.provider, self.full_path(), config, header)


def _without_stream_name(error: Exception) -> str:
    return str(error).replace('in "<unicode string>", ', "").replace('in "<file>", ', "")


def install() -> None:
    Plugins.instance().register(CheckedFiles)
    Plugins.instance().register(HookregSearchPath)
    ConfigStore.instance().store("hookreg_defaults", default_tree(), provider="hookreg")
    register_resolver("hookreg.folder", _folder, replace=True)


def _folder(named: object, default: str) -> str:
    return os.path.expanduser(str(named or default))  # noqa: PTH111 (Path's raises on ~nobody)
