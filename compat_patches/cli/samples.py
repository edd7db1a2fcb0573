"""Reads the file of `quantize --data`: plain text, or JSON records of texts or of chats."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any

from .terminal import CommandError

_FIELDS = ("text", "messages")


def read_samples(file: Path) -> list[Any]:
    """Each is a text, or a list of chat messages."""
    text = _read_text(file)
    if file.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        samples = [_sample(record, f"{place} of {file}") for place, record in _records(text, file)]
    else:
        samples = [text]
    samples = [sample for sample in samples if (sample.strip() if isinstance(sample, str) else sample)]
    if not samples:
        raise CommandError(f"{file} holds no text to calibrate on")
    return samples


def _read_text(file: Path) -> str:
    try:
        data = file.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CommandError(f"{file} is not text in UTF-8: see byte {error.start}") from None
    if "\0" in text:
        raise CommandError(f"{file} is not text: it holds a null byte")
    return text.replace("\r\n", "\n")


def _records(text: str, file: Path) -> list[tuple[str, Any]]:
    """The file is one JSON list, or has a record on each line. Each comes with its place, for messages."""
    try:
        whole = json.loads(text)
    except ValueError:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        return [(f"line {number}", _parsed(line, f"line {number} of {file}")) for number, line in lines]
    records = whole if isinstance(whole, list) else [whole]
    return [(f"record {number}", record) for number, record in enumerate(records, 1)]


def _parsed(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise CommandError(f"{place} is not JSON: {error.msg}") from None


def _sample(record: Any, place: str) -> Any:
    sample = next((record[field] for field in _FIELDS if field in record), None) if isinstance(record, dict) else record
    is_chat = isinstance(sample, list) and all(isinstance(turn, dict) and "role" in turn for turn in sample)
    if not isinstance(sample, str) and not is_chat:
        raise CommandError(f'{place} has neither a "text" nor "messages", each with a "role" and a "content"')
    return sample
