"""A model's files, in a folder, in a GGUF file or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from outrider.config.options import EngineOptions
from outrider.loading.gguf.model import DRAFTER, GgufModel, models_among, with_tag
from outrider.loading.origin import ADAPTER_CONFIG, PART, Origin, is_on_disk, split_tag
from outrider.validation import user_path

MARKS_OF_A_FOLDER = ("config.json", "tokenizer_config.json", "tokenizer.json", ADAPTER_CONFIG)
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
WEIGHT_SUFFIXES = (".safetensors", ".bin")


class Repository:
    """Fetches the small files at once, and others only by name: a repository may hold several
    copies of the weights."""

    def __init__(self, name: str, revision: str | None = None, as_it_is: bool = False) -> None:
        """The folder of an adapter stands for its base model with that adapter, unless it is to be
        taken `as_it_is`."""
        self.adapter: Repository | None = None
        self.has_warned = False  # of settings that are ignored
        self._open(name, revision)
        if not as_it_is and (settings := self.read_json(ADAPTER_CONFIG)) is not None:
            self.adapter = Repository(name, revision, as_it_is=True)
            files = (*WEIGHT_FILES, *(f"{each}.index.json" for each in WEIGHT_FILES))
            if not any(self.origin.read(file, 1) for file in files):
                self._open_base(settings)

    @classmethod
    def of(cls, options: EngineOptions) -> "Repository":
        repository = cls(options.model, options.revision)
        if options.lora:
            if repository.adapter:
                raise ValueError(f"lora: {options.model} has an adapter already; one is the limit")
            repository.adapter = cls(options.lora, as_it_is=True)
            if repository.adapter.read_json(ADAPTER_CONFIG) is None:
                raise ValueError(f"lora: {options.lora} has no {ADAPTER_CONFIG}")
        return repository

    def _open_base(self, adapter_settings: dict[str, Any]) -> None:
        own = self.name
        try:
            self._open(
                adapter_settings.get("base_model_name_or_path") or "",
                adapter_settings.get("revision"),
            )
        except ValueError as error:
            raise ValueError(
                f"{own} is an adapter, and its base model is not to be had: {error}. Give the base "
                f"model, with lora set to {own}"
            ) from None

    def _open(self, name: str, revision: str | None) -> None:
        self.name = name
        self.gguf: GgufModel | None = None
        self.location, tag = split_tag(name)
        self.folder = user_path(self.location)
        self.is_local = is_on_disk(name)
        if self.is_local:
            self.origin = Origin(str(self.folder.absolute()))
        else:
            from outrider.loading import hub

            self.folder = hub.download_settings(self.location, revision)
            self.origin = Origin(self.location, self.folder.name)
        if self.folder.is_file():
            if tag:
                raise ValueError(f"{self.location} is one file, so it takes no tag (:{tag})")
            self.gguf = GgufModel(self.origin, self.folder.name)
        elif file := self._choose_gguf(tag):
            self.gguf = GgufModel(self.origin, file)

    @property
    def awaits_download(self) -> bool:
        """Whether none of its weights have come from the hub yet."""
        if self.gguf:
            return not any(map(self.origin.find, self.gguf.files))
        return not (
            self.is_local or any(x.suffix in WEIGHT_SUFFIXES for x in self.folder.iterdir())
        )

    def local_gguf_parts(self) -> list[Path]:
        """Empty for a model on the hub, or of another kind."""
        files = self.gguf.files if self.gguf and self.is_local else []
        return [path for file in files if (path := self.origin.find(file))]

    def drafter_beside(self) -> str | None:
        """The name of a GGUF file that holds only the MTP layer of this one's model."""
        if self.gguf is None:
            return None
        folder = self.folder.parent if self.folder.is_file() else self.folder
        own = PART.sub("", Path(self.gguf.files[0]).name).removesuffix(".gguf").lower()
        found = {
            Path(stem).name.lower().removeprefix("mtp-"): file
            for stem, file in self._models(folder, None, drafters=True).items()
        }
        # Its name is the model's but for the type at its end, and the same type is preferred.
        fitting = [name for name in sorted(found) if own.startswith(name.rpartition("-")[0] + "-")]
        if not fitting:
            return None
        file = found[own if own in found else max(fitting, key=lambda name: name.rfind("-"))]
        return str(folder / file) if self.is_local else f"{self.location}:{Path(file).name}"

    def _models(self, folder: Path, tag: str | None, drafters: bool) -> dict[str, str]:
        """The hub is asked unless the one with this tag is here."""
        on_disk = (*folder.glob("*.gguf"), *folder.glob("*/*.gguf"))
        models = models_among((path.relative_to(folder).as_posix() for path in on_disk), drafters)
        if self.is_local or (tag and with_tag(models, tag, loosely=False)):
            return models
        from outrider.loading import hub

        return models_among(hub.list_files(self.location, self.origin.revision), drafters)

    def _choose_gguf(self, tag: str | None) -> str | None:
        """With no tag, only where there is no other kind of model."""
        # Some repositories of GGUF files have a config.json that only names the family.
        is_stub = (self.read_json("config.json") or {}).keys() == {"model_type"}
        if not (tag or is_stub) and any((self.folder / n).is_file() for n in MARKS_OF_A_FOLDER):
            return None
        models = self._models(self.folder, tag, drafters=bool(DRAFTER.search(tag or "")))
        found = with_tag(models, tag) if tag else sorted(models.values())
        if len(found) == 1 or not (found or tag):
            return found[0] if found else None
        choices = ", ".join(sorted(models_among(found) or models)) or "none"
        problem = "several GGUF files" if found else "no GGUF file"
        raise ValueError(
            f"{self.location} has {problem}{f' for {tag}' if tag else ''}; give "
            f"{self.location}:TAG, where TAG is the end of one of these names: {choices}"
        )

    def read_json(self, name: str) -> dict[str, Any] | None:
        if self.gguf:
            return self.gguf.settings.get(name)
        path = self.folder / name
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content
