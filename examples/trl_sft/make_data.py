"""Write the paragraphs of Python's language reference to data/train.jsonl."""

import json
from pathlib import Path
from pydoc_data.topics import topics

paragraphs = dict.fromkeys(
    " ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")
)
rows = [json.dumps({"text": text}) for text in paragraphs if len(text) > 80]
Path("data").mkdir(exist_ok=True)
Path("data/train.jsonl").write_text("\n".join(rows) + "\n")
