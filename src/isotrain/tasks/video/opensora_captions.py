"""Captions in the form that Open-Sora 1.2's released weights have learnt."""

import html
import re
import unicodedata
from urllib.parse import unquote_plus

from isotrain.tasks.video.config import CaptionSettings

_DOMAINS = "com|co|ru|net|org|edu|gov|it"
_FILE_ENDINGS = "png|jpg|jpeg|bmp|webp|eps|pdf|apk|mp4"
#: Patterns and what takes their place, in order.
Rules = list[tuple[str, str]]

_MARKUP: Rules = [
    ("<person>", "person"),
    (rf"\b(https?:/{{1,3}}|www\.|[a-z0-9./-]+\.({_DOMAINS}))([\w./-]*\w)?\b/?", ""),
    (r"</?[a-z][^<>]*>", ""),
    (r"@\w+", ""),
    ("[\u31c0-\u4dff\u4e00-\u9fff]+", ""),
]
_PUNCTUATION: Rules = [
    ("[-\u058a\u05be\u2010-\u2015\u2e3a\u2e3b\u301c\u3030\u30a0\ufe31\ufe32\ufe58\ufe63\uff0d]+", "-"),
    ("[`\u00b4\u00ab\u00bb\u201c\u201d\u00a8]", '"'),
    ("[\u2018\u2019]", "'"),
    (r"\d{1,3}(\.\d{1,3}){3}", " "),
    (r"\\n", " "),
    (r"#(\d{1,3}|\d{5,})\b|\b\d{6,}\b", ""),
    (rf"\S+\.({_FILE_ENDINGS})", ""),
    (r"[\"']{2,}", '"'),
    (r"\.{2,}|[#&@~*|/\\()\[\]{}®©™]+|\s+\.\s+", " "),
]
# What upstream takes for a web shop's codes and slogans. It costs a shipping container its first word.
_CLUTTER: Rules = [
    (r"\b([a-z]{1,3}\d{3,15}|[a-z]+\d+[a-z]+|\d+[a-z]+\d+)\b", ""),
    (r"(worldwide\s+)?(free\s+)?shipping|(free\s)?download(\sfree)?", ""),
    (r"\bclick\s(for|on)\s\w+|\bpage\s+\d+\b", ""),
    (rf"\b({_FILE_ENDINGS})(\simages?)?\b", ""),
    (r"\b\d+\.?\d*[x\u00d7]\d+\.?\d*\b", ""),
]
_SPACING: Rules = [
    (r"(?<=\w)\s+:\s+", ": "),
    (r"(?<=\D)([,.])(?=\w)", r"\1 "),
    (r"\s+", " "),
    (r"""^["'](.+)["']$""", r"\1"),
    (r"^['_,:;-]|['_,:+-]$", ""),
]
# Ligatures, and letters of full width.
_WIDE_FORMS = re.compile("[\ufb00-\ufb06\uff01-\uff5e\u3000]")


def _apply(rules: Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _clean_once(text: str) -> str:
    text = _apply(_MARKUP, unquote_plus(text).strip().lower())
    text = _apply(_PUNCTUATION, html.unescape(text))
    if text.count("-") + text.count("_") > 3:
        text = re.sub("[-_]", " ", text)
    text = _WIDE_FORMS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return _apply(_SPACING, _apply(_CLUTTER, text.strip())).strip()


def clean_caption(text: str) -> str:
    """Twice, as upstream does: the first pass may uncover more."""
    return _clean_once(_clean_once(text))


def with_scores(prompt: str, settings: CaptionSettings) -> str:
    """A label that the prompt has already is left as it is."""
    scores = {"aesthetic score": settings.aesthetic_score, "motion score": settings.motion_score}
    suffixes = {label: None if score is None else f"{score:.1f}" for label, score in scores.items()}
    for label, value in (suffixes | {"camera motion": settings.camera_motion}).items():
        if value is not None and f"{label}:" not in prompt.lower():
            prompt += f" {label}: {value}."
    return prompt
