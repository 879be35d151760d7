"""Each loss in a real run, against its formula written out again in NumPy's float64."""

import copy

import numpy as np
import pytest
import torch
from methods import METHODS, method_task
from ranks import on_ranks
from support import hook

import hookreg
from hookreg.components.self_supervised.kmeans import spherical_kmeans
from hookreg.components.self_supervised.sinkhorn import sinkhorn
from hookreg.core.collectives import Collectives


def array(tensor):
    return tensor.detach().double().numpy().copy()


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def sinkhorn_knopp(scores, epsilon=0.05, rounds=3):
    q = np.exp((scores - scores.max()) / epsilon)
    q /= q.sum()
    samples, prototypes = q.shape
    for _ in range(rounds):
        q /= q.sum(0, keepdims=True) * prototypes
        q /= q.sum(1, keepdims=True) * samples
    return q / q.sum(1, keepdims=True)


def k_means(points, centroids, rounds):
    centroids = centroids.copy()
    for _ in range(rounds):
        clusters = (points @ centroids.T).argmax(1)
        for cluster in set(clusters):
            centroids[cluster] = unit(points[clusters == cluster].sum(0))
    return centroids, (points @ centroids.T).argmax(1)


def record(method, *overrides, samples):
    """For each training batch: the views, what the model made of them, the loss and the weights."""
    steps = []
    task = method_task(method, *overrides, samples=samples)

    def note(task):
        if task.train:
            batch = task.last_batch
            steps.append(
                {
                    "views": batch.sample["views"],
                    "index": batch.indices,
                    "z": array(batch.model_output["embeddings"]),
                    "loss": None if batch.is_filler else batch.loss.item(),
                    "model": copy.deepcopy(task.base_model).double(),
                    "keys": array(task.loss.latest),
                    "state": copy.deepcopy(task.loss.get_extra_state()),
                    "buffers": shared_buffers[-1],
                    "epoch": task.epoch,
                }
            )

    def note_buffers(task):
        shared_buffers.append([buffer.clone() for buffer in task.base_model.buffers()])

    shared_buffers = []
    watcher = hook(on_loss_and_meter=note, on_start=note_buffers, on_update=note_buffers)
    hookreg.run(task, [watcher])
    return steps


def follow(trailing, model, momentum=0.7):
    for old, new in zip(trailing.parameters(), model.parameters(), strict=True):
        old.data = momentum * old.data + (1 - momentum) * new.data


def embed(network, views):
    projection = network.head.projection
    return unit(array(projection(network.trunk(torch.cat(views).double()))))


def moco_losses(steps):
    queue, encoder = array(steps[0][0]["state"]["queue"]), copy.deepcopy(steps[0][0]["model"])
    for ranks in steps:
        follow(encoder, ranks[0]["model"])
        keys = [embed(encoder, [rank["views"][1]]) for rank in ranks]
        for rank, key in zip(ranks, keys, strict=True):
            own = (rank["z"] * key).sum(-1, keepdims=True)
            yield -log_softmax(np.concatenate([own, rank["z"] @ queue.T], -1) / 0.2)[..., 0].mean()
        queue = np.concatenate([*keys, queue])[:11]


def swav_losses(steps, momentum=False):
    queues = [np.zeros((2, 0, 6)) for _ in range(2)]
    trailing = copy.deepcopy(steps[0][0]["model"])
    length = 10 // len(steps[0])
    for step, ranks in enumerate(steps):
        model = assigner = ranks[0]["model"]
        assigned = [rank["z"][:2] for rank in ranks]
        if momentum:
            follow(assigner := trailing.train(step < 2), model)
            for layer in trailing.head.prototypes:
                layer.weight.data = torch.from_numpy(unit(array(layer.weight)))
            for own, shared in zip(trailing.buffers(), ranks[0]["buffers"], strict=True):
                own.copy_(shared)
            assigned = [embed(trailing, rank["views"][:2]).reshape(2, -1, 6) for rank in ranks]
        terms = [[] for _ in ranks]
        for trained, assigning in zip(model.head.prototypes, assigner.head.prototypes, strict=True):
            assert np.allclose(np.linalg.norm(array(trained.weight), axis=1), 1)
            for crop in (0, 1):
                rows = [z[crop] for z in assigned]
                rows += [queue[crop] for queue in queues[: len(ranks)] if step >= 2]
                targets = sinkhorn_knopp(np.concatenate(rows) @ array(assigning.weight).T)
                shares = np.split(targets, np.cumsum([len(part) for part in rows]))
                for rank, q, own in zip(ranks, shares, terms, strict=False):
                    logs = log_softmax(rank["z"] @ array(trained.weight).T / 0.1)
                    own += [-(q * logs[view]).sum(1).mean() for view in range(3) if view != crop]
        yield from map(np.mean, terms)
        for number, z in enumerate(assigned):
            queues[number] = np.concatenate([z, queues[number]], 1)[:, :length]


def deepcluster_losses(steps):
    banks = {}
    for ranks in steps:
        for rank in ranks:
            state, terms = rank["state"], []
            banks.update({(rank["epoch"], i): rank["z"][:, n] for n, i in enumerate(rank["index"])})
            for h, (centroids, labels) in enumerate(
                zip(state["centroids"], state["assignments"], strict=True)
            ):
                if rank["epoch"]:  # the clusters are a fixed point over last epoch's embeddings
                    points = np.stack([banks[0, index][h % 2] for index in range(len(labels))])
                    expected, clusters = k_means(points, array(centroids), rounds=1)
                    assert clusters.tolist() == labels.tolist()
                    assert np.allclose(expected, array(centroids), atol=1e-5)
                logs = log_softmax(rank["z"] @ array(centroids).T / 0.1)
                terms.append(-logs[:, range(len(rank["index"])), labels[rank["index"]]].mean())
            yield np.mean(terms)


FORMULAS = {
    "moco": moco_losses,
    "swav": swav_losses,
    "swav_momentum": lambda steps: swav_losses(steps, momentum=True),
    "deepclusterv2": deepcluster_losses,
}
CONVERGED = {"deepclusterv2": ["LOSS.deepclusterv2_loss.kmeans_iters=20"]}


def assert_follows_formula(method, by_rank):
    steps = [[x for x in ranks if x["loss"] is not None] for ranks in zip(*by_rank, strict=True)]
    measured = [rank["loss"] for ranks in steps for rank in ranks]
    assert len(measured) >= 8
    assert measured == pytest.approx(list(FORMULAS[method](steps)), rel=2e-4)


@pytest.mark.parametrize("method", METHODS)
def test_in_one_process(method):
    assert_follows_formula(method, [record(method, *CONVERGED.get(method, ()), samples=14)])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("samples", [21, 19], ids=["unequal batches", "a filler"])
def test_on_two_ranks(method, samples):
    overrides = CONVERGED.get(method, ())
    if method == "moco":  # with no BatchNorm, a key does not depend on where it is shuffled to
        overrides = "MODEL=mlp", "MODEL.HEAD.batch_norm=false", "DATA.TRAIN.VIEWS.small_size=1"
        overrides += ("MODEL.NET.dropout=0",)
    by_rank = on_ranks(2, lambda _: record(method, *overrides, samples=samples))
    assert any(step["loss"] is None for step in by_rank[1]) == (samples == 19)
    assert_follows_formula(method, by_rank)


def test_mocos_keys_are_encoded_among_other_ranks_images_and_come_back_in_order():
    def run(_):
        encoded, steps = [], []
        task = method_task("moco", samples=19, test_data=None)
        task.loss.key_encoder.register_forward_hook(
            lambda _, images, output: encoded.append((images[0], output["embeddings"][0]))
        )

        def note(task):
            batch = task.last_batch
            own = batch.sample["views"][1], task.loss.latest
            steps.append(None if batch.is_filler else (own, encoded[-1]))

        hookreg.run(task, [hook(on_loss_and_meter=note)])
        return steps

    moved = 0
    for ranks in zip(*on_ranks(2, run), strict=True):
        ranks = [rank for rank in ranks if rank]
        key_of = {x.sum().item(): key for _, seen in ranks for x, key in zip(*seen, strict=True)}
        for (images, keys), (dealt, _) in ranks:
            assert keys.equal(torch.stack([key_of[image.sum().item()] for image in images]))
            moved += len({x.sum().item() for x in dealt} - {x.sum().item() for x in images})
    assert moved > 4


@pytest.mark.parametrize("epsilon", [0.05, 0.004])
def test_sinkhorn_holds_where_float32_would_underflow(epsilon):
    scores = torch.rand(9, 5, generator=torch.Generator().manual_seed(0)) * 2 - 1
    scores[:, 0], scores[3] = -1, -1  # a prototype, and a sample, that nothing is near
    got = sinkhorn(scores, epsilon, 3, Collectives())
    assert np.allclose(got, sinkhorn_knopp(array(scores), epsilon), atol=1e-4)


def test_k_means_keeps_the_centroid_of_an_empty_cluster():
    points = unit(np.random.default_rng(0).random((30, 4)))
    start = np.concatenate([points[:3], -points[:1]])
    centroids, clusters = spherical_kmeans(
        torch.tensor(points), torch.tensor(start), 2, Collectives()
    )
    expected, expected_clusters = k_means(points, start, 2)
    assert np.allclose(centroids, expected) and np.allclose(centroids[3], start[3])
    assert clusters.tolist() == expected_clusters.tolist()


def test_hard_assignments_last_for_their_updates():
    option = "LOSS.swav_loss.temp_hard_assignment_iters=1"
    soft, hard = record("swav", samples=8), record("swav", option, "CHECKPOINT.DIR=b", samples=8)
    terms = []
    for layer in hard[0]["model"].head.prototypes:
        scores = hard[0]["z"] @ array(layer.weight).T
        for crop, view in [(0, 1), (0, 2), (1, 0), (1, 2)]:
            chosen = sinkhorn_knopp(scores[crop]).argmax(1)
            terms.append(-log_softmax(scores[view] / 0.1)[range(4), chosen].mean())
    assert hard[0]["loss"] == pytest.approx(np.mean(terms), rel=1e-4) != soft[0]["loss"]
