"""Every way to give a picture makes the same example, and a picture that cannot be used is named with its row."""

import base64
import contextlib
import http.server
import threading
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import seeing
import tiny
from PIL import Image

import finetune
from nibbletune.base.processor import open_gallery
from nibbletune.base.repository import Repository
from nibbletune.base.source import ModelSource
from nibbletune.base.tokenizer import load_tokenizer
from nibbletune.config import flags
from nibbletune.config.options import HubOptions, TrainConfig
from nibbletune.data.chat.format import ChatFormat
from nibbletune.data.groups import RowKind
from nibbletune.data.loading import load_data
from nibbletune.io.errors import UsageError
from nibbletune.pictures import decoding
from nibbletune.runs.record import Conventions, PromptFormat

PLAIN = {"image": "a.png", "question": "What?", "answer": "So."}
TEXT = {"type": "text", "text": "What?"}
ANSWER = {"role": "assistant", "content": "So."}


@pytest.fixture(scope="module")
def source(seeing_models):
    return ModelSource(Repository(str(seeing_models("qwen3_vl")), HubOptions()))


@pytest.fixture
def load(source):
    """load(rows or a path) is the data, as a run would read it."""
    seeing.draw("data/a.png")

    def loaded(rows, kind=RowKind.ANSWER, **options):
        path = tiny.write_rows("data/rows.jsonl", rows) if isinstance(rows, list) else rows
        config = flags.parse(TrainConfig, tiny.as_flags({"data_path": path, "val_set_size": 0} | options), "")
        gallery = open_gallery(source, None, config.data.fetch_images)
        chat = ChatFormat(load_tokenizer(source.repository), PromptFormat(), gallery)
        return load_data(config, chat, kind, Conventions())

    return loaded


def ids_of(data):
    return [data.train_set[index].sequences[0].ids.tolist() for index in range(len(data.train_set))]


def fault(load, rows, **options):
    with pytest.raises(UsageError) as refused:
        load(rows, **options)
    return str(refused.value)


def chat(*parts, **columns):
    return {"messages": [{"role": "user", "content": [*parts, TEXT]}, ANSWER], **columns}


def test_every_layout_gives_the_same_tokens(load):
    encoded = base64.b64encode(Path("data/a.png").read_bytes()).decode()
    uri = f"data:image/png;base64,{encoded}"
    gemini = [{"inlineData": {"mimeType": "image/png", "data": encoded}}, {"text": "What?"}]
    layouts = [
        PLAIN,
        chat({"type": "image_url", "image_url": {"url": uri, "detail": "high"}}),
        chat({"type": "input_image", "image_url": uri}),
        chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}),
        chat({"image": {"format": "png", "source": {"bytes": encoded}}}),
        chat({"type": "image", "image": Path("data/a.png").absolute().as_uri()}),
        chat({"type": "image", "text": None}, images=["a.png"]),
        chat({"type": "image", "path": "a.png"}, image="a.png"),
        {"contents": [{"role": "user", "parts": gemini}, {"role": "model", "parts": [{"text": "So."}]}]},
        {"messages": [{"role": "user", "content": "What?", "images": [encoded]}, ANSWER]},
        {"messages": [{"role": "user", "content": "<image>What?"}, ANSWER], "images": ["a.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "So."}],
            "image": "a.png",
        },
        {"prompt": [{"role": "user", "content": "What?"}], "completion": [ANSWER], "images": '["a.png"]'},
        PLAIN | {"image_url": "https://example.com/where-it-came-from.png"},
        PLAIN | {"image": "..\\data\\a.png"},
    ]
    first, *others = ids_of(load(layouts))
    assert others == [first] * (len(layouts) - 1) and sum(token < 0 for token in first) == 6


def test_so_do_tables_folders_and_files_with_the_pictures_inside(load):
    expected = ids_of(load([PLAIN]))
    Path("data/rows.jsonl").unlink()
    pd.DataFrame([PLAIN]).rename(columns={"image": "scan"}).to_csv("data/table.csv", index=False)
    assert "--columns image=scan" in fault(load, "data/table.csv")
    assert ids_of(load("data/table.csv", columns="image=scan")) == expected

    seeing.draw("folder/train/b.png")
    tiny.write_rows("folder/train/metadata.jsonl", [{"file_name": "b.png", "question": "What?", "answer": "So."}])
    assert ids_of(load("folder")) == ids_of(load("folder", columns="image=file_name")) == expected

    inside = {"bytes": Path("data/a.png").read_bytes(), "path": "gone.png"}
    table = datasets.Dataset.from_list([PLAIN | {"image": inside}]).cast_column("image", datasets.Image())
    table.to_parquet("rows.parquet")
    table.save_to_disk("saved")
    assert ids_of(load("rows.parquet")) == ids_of(load("saved")) == expected


def test_rows_from_python_may_hold_pillows_pictures(source):
    picture = Image.open(seeing.draw("a.png"))
    rows = [PLAIN | {"image": picture}, PLAIN | {"image": Path("a.png").read_bytes()}, PLAIN]
    finetune.finetune(base_model=source.name, data_path=rows, dry_run=True, dump_examples="dump.jsonl")
    for line in seeing.lines(Path("dump.jsonl").read_text()):
        assert decoding.decode(Path(line["images"][0]).read_bytes()).tobytes() == picture.tobytes()


@pytest.mark.parametrize("column", ["text", "caption"])
def test_a_picture_with_only_a_text_is_a_caption(load, column):
    asked = {"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}, ANSWER]}
    first, second = ids_of(load([{"image": "a.png", column: "So.", "system": "Hi."}, asked | {"system": "Hi."}]))
    assert first == second


def test_where_answers_are_sampled_a_lone_text_is_the_question(load):
    first, second = ids_of(load([{"image": "a.png", "text": "What?"}, PLAIN], RowKind.PROMPT))
    assert first == second


def test_several_columns_may_hold_pictures(load):
    seeing.draw("data/b.png", seed=1)
    named = load(
        [{"front": "a.png", "back": "b.png", "question": "What?", "answer": "So."}], columns="image=front,image=back"
    )
    assert ids_of(named) == ids_of(load([PLAIN | {"image": ["a.png", "b.png"]}]))


def test_a_tag_in_a_row_with_no_picture_stays_text(load):
    data = load([PLAIN, {"image": None, "question": "<image><|image_pad|>What?", "answer": "So."}])
    _, ids = ids_of(data)
    assert "<image><|image_pad|>What?" in data.chat.tokenizer.decode(ids)
    assert data.chat.gallery.processor.placeholder_id not in ids


def test_a_photo_is_upright_and_what_is_transparent_is_white():
    upright = Image.open(seeing.draw("upright.png"))
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    upright.transpose(Image.Transpose.ROTATE_90).save("photo.png", exif=exif)
    assert decoding.decode(Path("photo.png").read_bytes()).tobytes() == upright.tobytes()
    assert decoding.decode(decoding.encode(Image.new("RGBA", (1, 1)))).getpixel((0, 0)) == (255, 255, 255)
    grey = Image.fromarray(np.full((1, 1), 100 * 257, np.uint16))
    assert decoding.decode(decoding.encode(grey)).getpixel((0, 0)) == (100, 100, 100)


FAULTS = {
    "is missing": lambda path: None,
    "is damaged": lambda path: path.write_bytes(Path("data/a.png").read_bytes()[:-60]),
    "is in none of the formats": lambda path: path.write_text("<html>"),
    "has more than the limit": lambda path: Image.new("1", (9000, 9000)).save(path),
    "has several pages": lambda path: Image.new("L", (9, 9)).save(path, "TIFF", append_images=[Image.new("L", (9, 9))]),
    "has a shape that the model's processor refuses": lambda path: Image.new("L", (1000, 2)).save(path),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_picture_is_named_with_its_row_or_skipped_until_it_is_mended(load, cause):
    FAULTS[cause](Path("data/bad.png"))
    rows = [PLAIN, PLAIN | {"image": "bad.png"}]
    assert f"line 2: the picture bad.png {cause}" in fault(load, rows)
    assert len(load(rows, skip_bad_rows=True).train_set) == 1
    seeing.draw("data/bad.png", seed=1)
    first, second = ids_of(load(rows, skip_bad_rows=True))
    assert first != second


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PLAIN | {"question": "<image> or <image>?"}, "places for 2 pictures, and its columns list 1"),
        (chat({"type": "image"}), "places for 1 picture, and its columns list 0"),
        (
            PLAIN | {"answer": [{"role": "assistant", "content": [{"type": "image", "url": "a.png"}]}], "image": ""},
            "user's",
        ),
        (PLAIN | {"video": "a.mp4"}, "only text and pictures"),
        (chat({"type": "input_audio", "input_audio": {"data": "AAAA"}}), "only text and pictures"),
        (PLAIN | {"image": 7}, "Give a path"),
        (PLAIN | {"image": {"src": "a.png"}}, "Give a path"),
        (PLAIN | {"image": "~scan.png"}, "is missing"),
        (PLAIN | {"question": ""}, "its question is empty"),
        (PLAIN | {"back": ["b.png"]}, "--columns image=back"),
        ({"filename": "elsewhere.heic", "question": "What?", "answer": "So."}, "--columns image=filename"),
        ({"image": "a.png", "text": "A meme", "label": 1}, "cannot tell"),
        ({"image": "a.png", "caption": "A cat", "question": "What?", "label": "cat"}, "cannot tell"),
        ({"image": "a.png", "caption": ["One", "Two"]}, "list of captions"),
        ({"image": "a.png", "text": "User: <image>What? Assistant: So."}, "no caption"),
    ],
)
def test_a_row_whose_pictures_have_no_place_is_refused(load, row, cause):
    assert cause in fault(load, [row])


def test_a_url_is_fetched_only_when_asked_and_its_token_is_never_shown(load):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory="data")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        with contextlib.ExitStack() as stack:
            stack.callback(server.shutdown)
            address = f"http://127.0.0.1:{server.server_port}"
            rows = [PLAIN | {"image": f"{address}/a.png?token=SECRET"}]
            refusal = fault(load, rows)
            assert "--fetch_images" in refusal and "SECRET" not in refusal and not asked
            assert ids_of(load(rows, fetch_images=True)) == ids_of(load([PLAIN]))
            refusal = fault(load, [PLAIN | {"image": f"{address}/none.png?token=SECRET"}], fetch_images=True)
            assert "404" in refusal and "SECRET" not in refusal

            late = [PLAIN, PLAIN | {"image": f"{address}/late.png"}]
            assert len(load(late, fetch_images=True, skip_bad_rows=True).train_set) == 1
            seeing.draw("data/late.png")
            assert len(load(late, fetch_images=True, skip_bad_rows=True).train_set) == 2


@pytest.mark.parametrize(
    "limit", [{"cutoff_len": 8}, {"source_max_len": 12}, {"cutoff_len": 8, "train_on_inputs": True}]
)
def test_no_cut_falls_inside_a_picture(load, limit):
    assert "--max_pixels" in fault(load, [PLAIN], **limit)


def test_a_pictures_tokens_are_never_labels(load):
    (sequence,) = load([PLAIN], train_on_inputs=True).train_set[0].sequences
    assert np.array_equal(sequence.trained, sequence.ids >= 0)


def test_the_same_file_in_another_folder_has_its_own_pictures(load, monkeypatch):
    first = ids_of(load([PLAIN]))
    seeing.draw("other/data/a.png", seed=1)
    monkeypatch.chdir("other")
    assert ids_of(load([PLAIN])) != first
