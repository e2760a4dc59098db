"""Small data sets in the real file formats, written without litflock's help."""

import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
from PIL import Image

CIFAR_FILES = {10: [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], 100: ["train", "test"]}


def write_fashion_mnist(folder, packed=True):
    """Returns the images and labels of "train" and of "t10k"."""
    folder.mkdir(parents=True, exist_ok=True)
    random, written = np.random.default_rng(0), {}
    for split, count in (("train", 20), ("t10k", 7)):
        images, labels = random.integers(256, size=(count, 28, 28)), random.integers(10, size=count)
        for kind, array in (("images", images), ("labels", labels)):
            content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + bytes(array.flat)
            name = f"{split}-{kind}-idx{array.ndim}-ubyte"
            (folder / (name + ".gz" * packed)).write_bytes(gzip.compress(content) if packed else content)
        written[split] = images, labels
    return written


def write_cifar(folder, classes=10, binary=False, dump=lambda batch: pickle.dumps(batch, protocol=2)):
    """Returns the images and labels of each file, with the test file last."""
    folder.mkdir(parents=True, exist_ok=True)
    random, written = np.random.default_rng(0), []
    for name in CIFAR_FILES[classes]:
        pixels, labels = random.integers(256, size=(4, 3072), dtype=np.uint8), random.integers(classes, size=4)
        if binary:
            columns = [labels // 5, labels, pixels] if classes == 100 else [labels, pixels]
            (folder / f"{name}.bin").write_bytes(np.column_stack(columns).astype(np.uint8).tobytes())
        else:
            key = b"labels" if classes == 10 else b"fine_labels"
            (folder / name).write_bytes(dump({b"data": pixels, key: labels.tolist(), b"batch_label": b""}))
        written.append((pixels.reshape(-1, 3, 32, 32), labels))
    return written


def picture(seed, size=(48, 40)):
    """A smooth colour image."""
    corners = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize(size, Image.Resampling.BILINEAR)


def write_tree(root, classes=("n01", "n02", "n03"), val="val"):
    """Three training and two validation JPEGs per class. The latter are named as ImageNet's, and numbered 1 up."""
    for label, name in enumerate(classes):
        for folder in ("train", val):
            (root / folder / name).mkdir(parents=True)
        for n in range(3):
            picture(100 + 10 * label + n).save(root / "train" / name / f"image_{n}.JPEG")
        for number in (1 + label, 1 + label + len(classes)):
            picture(number).save(root / val / name / f"ILSVRC2012_val_{number:08d}.JPEG")
    return root


def pack(folder, archive, extra=()):
    """Tar a folder. `extra` are further members, as (name, link target or None)."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w" if archive.suffix == ".tar" else "w:gz") as tar:
        tar.add(folder, folder.name)
        for name, link in extra:
            member = tarfile.TarInfo(name)
            if link:
                member.type, member.linkname = tarfile.SYMTYPE, link
            tar.addfile(member, io.BytesIO())
    return archive


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def all_batches(data):
    """Every training and validation batch of a data module, under a fixed seed."""
    data.prepare_data()
    data.setup("fit")
    torch.manual_seed(0)
    return [*data.train_dataloader(), *data.val_dataloader()]


@contextmanager
def serving(folder):
    """Serves a folder on loopback. Yields its address, and the list of paths asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

        def log_error(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", asked
        finally:
            server.shutdown()
