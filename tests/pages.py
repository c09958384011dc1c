"""Reading a report's files back."""

import base64
import csv
from html.parser import HTMLParser
from xml.etree import ElementTree


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    @property
    def parts(self):
        return [attrs["id"] for tag, attrs in self.tags if tag == "h2"]

    @property
    def picture_texts(self):
        sources = [attrs["src"].partition(",")[2] for tag, attrs in self.tags if tag == "img"]
        pictures = [ElementTree.fromstring(base64.b64decode(source)) for source in sources]
        return {"".join(node.itertext()) for picture in pictures for node in picture.findall(".//{*}text")}


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
