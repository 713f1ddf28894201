"""Compute a backbone's features for photographs, running it at most once on each."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import PIL
import timm
import torch

from secondsite.data.photos.decoding import quiet_decoders
from secondsite.data.photos.photos import Photos
from secondsite.errors import InputError
from secondsite.models.images.feature_cache import FeatureCache
from secondsite.models.images.network import ImageNetwork
from secondsite.parallel import MAX_THREADS, ahead
from secondsite.progress import progress
from secondsite.training.devices import device_of, one_thread
from secondsite.version import __version__

CPU_BATCH, GPU_BATCH = 4, 16
_SETTINGS_IN_KEY = ("framing", "taps", "local_contrast", "mean", "std", "tokens", "token_share")


def backbone_key(network: ImageNetwork) -> str:
    """Return a hash of everything but the image on which `ImageNetwork.pooled` depends."""
    settings, architecture = asdict(network.settings), asdict(network.architecture)
    made = [__version__, timm.__version__, PIL.__version__, architecture]
    digest = hashlib.sha256(
        json.dumps([*made, *(settings[key] for key in _SETTINGS_IN_KEY)]).encode()
    )
    for name, tensor in network.state_dict().items():
        if name.startswith(("backbone.", "reducer.")):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()[:32]


def pooled_features(network: ImageNetwork, photos: Photos) -> np.ndarray:
    """Return the (N, L) float32 features, computing only those that are not in the cache."""
    contents, first, row = np.unique(photos.contents, return_index=True, return_inverse=True)
    found, absent = np.empty((len(contents), len(network.mask)), np.float32), []
    with FeatureCache(backbone_key(network)) as cache:
        for index, content in enumerate(contents.tolist()):
            if len(cached := cache.get(content) or b"") == found[index].nbytes:
                found[index] = np.frombuffer(cached, "<f4")
            else:
                absent.append(index)

        device, framing = device_of(network.eval()), network.settings.framing
        batch_size = CPU_BATCH if device.type == "cpu" else GPU_BATCH
        batch_size = 1 if network.settings.tokens == "ltmp" else batch_size
        paths = photos.paths.gather(first).to_list()

        @torch.inference_mode()
        def run(start: int) -> tuple[list[int], np.ndarray]:
            batch = absent[start : start + batch_size]
            pixels = np.stack([framing.pixels(Path(paths[index])) for index in batch])
            return batch, network.pooled(torch.from_numpy(pixels).to(device)).cpu().numpy()

        # Each thread decodes and runs whole batches, which is quicker than splitting each layer.
        threads = 1 if device.type == "mps" else min(torch.get_num_threads(), MAX_THREADS)
        with one_thread(), quiet_decoders(), progress("Features", len(absent)) as advance:
            for batch, pooled in ahead(run, range(0, len(absent), batch_size), threads):
                if not np.isfinite(pooled).all():
                    raise InputError("The backbone gives NaN or infinity. Check its weights.")
                found[batch] = pooled
                cache.put({bytes(contents[i]): found[i].astype("<f4").tobytes() for i in batch})
                advance(len(batch))
    return found[row]
