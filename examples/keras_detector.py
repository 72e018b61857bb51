"""Fit a small two-stage detector in Keras to find discs, squares and triangles, then save it and load it again.

A backbone with a deformable layer makes one feature map. The first stage proposes boxes from anchors, and the second
pools each proposal, names its shape and moves it. KERAS_BACKEND chooses TensorFlow, JAX or PyTorch. The saved model
goes from images to detections, and opens on any of the three.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import regionops
from regionops.keras import NonMaxSuppression, Proposal, RoIAlign, SelfDeformConv2D

SIDE, STRIDE, CHANNELS = 64, 8, 32
SHAPES = "disc", "square", "triangle"
OBJECTS = 3  # in each scene
ANCHOR_SIZES = 16, 24
PROPOSALS = 16  # for each scene
BATCH, EPOCHS = 8, 10


def make_scenes(random, count):
    """Images `(count, SIDE, SIDE, 3)`, and their objects `(count, OBJECTS, 5)`: a box and an index into `SHAPES`."""
    # Each object has a quarter of the image to itself.
    quarters = random.random((count, 4)).argsort()[:, :OBJECTS]
    sizes = random.uniform(14, 28, (count, OBJECTS, 2))
    corners = SIDE / 2 * np.stack([quarters % 2, quarters // 2], -1) + random.uniform(0, SIDE / 2 - sizes)
    shapes = random.integers(len(SHAPES), size=(count, OBJECTS, 1))

    # Coordinates that run from -1 to 1 across each box.
    across = 2 * (np.arange(SIDE) + 0.5 - corners[..., None]) / sizes[..., None] - 1
    x, y = across[:, :, 0, None, :], across[:, :, 1, :, None]
    disc, square, triangle = x**2 + y**2 < 1, (abs(x) < 1) & (abs(y) < 1), (2 * abs(x) < y + 1) & (y < 1)
    masks = np.choose(shapes[..., None], [disc, square, triangle])
    images = np.moveaxis(masks, 1, -1) @ random.uniform(0.3, 1, (count, 1, OBJECTS, 3))
    images += random.uniform(-0.2, 0.2, images.shape)
    return images.astype("float32"), np.concatenate([corners, corners + sizes, shapes], -1, dtype="float32")


def batches(random):
    """Each stage's loss makes its own targets from the objects."""
    while True:
        images, objects = make_scenes(random, BATCH)
        yield images, (objects, objects)


def centres_and_sizes(boxes):
    return (boxes[..., :2] + boxes[..., 2:4]) / 2, ops.maximum(boxes[..., 2:4] - boxes[..., :2], 1.0)


def encode(boxes, targets):
    """The deltas that move boxes onto targets, as `Proposal` reads them."""
    (centres, sizes), (target_centres, target_sizes) = centres_and_sizes(boxes), centres_and_sizes(targets)
    return ops.concatenate([(target_centres - centres) / sizes, ops.log(target_sizes / sizes)], -1)


def decode(boxes, deltas):
    centres, sizes = centres_and_sizes(boxes)
    centres, sizes = centres + deltas[..., :2] * sizes, sizes * ops.exp(deltas[..., 2:])
    return ops.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def match(boxes, objects):
    """For boxes `(N, n, 4)`: the object that each overlaps most, and their IoU."""
    first, second = ops.expand_dims(boxes, 2), ops.expand_dims(objects, 1)
    sides = ops.minimum(first[..., 2:4], second[..., 2:4]) - ops.maximum(first[..., :2], second[..., :2])
    shared = ops.prod(ops.relu(sides), -1)
    areas = ops.prod(centres_and_sizes(first)[1], -1) + ops.prod(centres_and_sizes(second)[1], -1)
    iou = shared / (areas - shared)
    return ops.take_along_axis(objects, ops.expand_dims(ops.argmax(iou, -1), -1), 1), ops.max(iou, -1)


def mean_where(chosen, values):
    """A mask keeps every shape fixed, as XLA needs."""
    return ops.sum(ops.where(chosen, values, 0.0)) / ops.maximum(ops.sum(ops.cast(chosen, "float32")), 1.0)


def box_loss(chosen, deltas, boxes, targets):
    return mean_where(chosen, ops.sum(ops.abs(deltas - encode(boxes, targets)), -1))


def first_stage_loss(objects, outputs):
    """`outputs` has each anchor's deltas and score."""
    deltas, scores = outputs[..., :4], outputs[..., 4]
    anchors = ops.reshape(regionops.anchor_grid(SIDE // STRIDE, STRIDE, ANCHOR_SIZES, 1, like=outputs), (1, -1, 4))
    targets, iou = match(anchors, objects)
    is_object, is_background = iou > 0.45, iou < 0.3
    score_loss = mean_where(is_object, ops.softplus(-scores)) + mean_where(is_background, ops.softplus(scores))
    return score_loss + box_loss(is_object, deltas, anchors, targets)


def second_stage_loss(objects, outputs):
    """`outputs` has each proposal's box, deltas and logits. The last logit is the background's."""
    boxes, deltas, logits = outputs[..., :4], outputs[..., 4:8], outputs[..., 8:]
    targets, iou = match(boxes, objects)
    is_object, is_real = iou > 0.5, boxes[..., 2] > 0  # padding is all zeros
    labels = ops.where(is_object, ops.cast(targets[..., 4], "int32"), len(SHAPES))
    class_loss = mean_where(is_real, ops.sparse_categorical_crossentropy(labels, logits, from_logits=True))
    return class_loss + box_loss(is_object, deltas, boxes, targets)


def block(convolution, maps):
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(convolution(maps)))


def build_models():
    """Two models that share their weights: one gives what the losses need, and the other gives detections."""
    maps = images = keras.Input((SIDE, SIDE, 3))
    for filters in 16, CHANNELS, CHANNELS:
        maps = block(layers.Conv2D(filters, 3, 2, "same", use_bias=False), maps)
    maps = block(SelfDeformConv2D(CHANNELS, 3, padding="same", use_bias=False), maps)

    scores, deltas = layers.Conv2D(len(ANCHOR_SIZES), 1)(maps), layers.Conv2D(4 * len(ANCHOR_SIZES), 1)(maps)
    proposals = Proposal(STRIDE, ANCHOR_SIZES, 1, post_nms_top_n=PROPOSALS, min_size=2)(scores, deltas)
    first_stage = layers.Concatenate()([layers.Reshape((-1, 4))(deltas), layers.Reshape((-1, 1))(scores)])

    pooled = RoIAlign(5, 1 / STRIDE, sampling_ratio=2, aligned=True)(maps, proposals.boxes, counts=proposals.counts)
    features = layers.Dense(128, activation="relu")(layers.Reshape((PROPOSALS, -1))(pooled))
    logits, deltas = layers.Dense(len(SHAPES) + 1)(features), layers.Dense(4, kernel_initializer="zeros")(features)
    second_stage = layers.Concatenate()([proposals.boxes, deltas, logits])

    scores, classes = (best[..., 0] for best in ops.top_k(ops.softmax(logits)[..., :-1], 1))
    suppress = NonMaxSuppression(0.3, 2 * OBJECTS, score_threshold=0.5)
    detections = suppress(decode(proposals.boxes, deltas), scores, classes, counts=proposals.counts)
    return keras.Model(images, (first_stage, second_stage)), keras.Model(images, detections._asdict())


def train(model, random, steps, jit_compile):
    optimiser = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(4e-3, EPOCHS * steps))
    model.compile(optimiser, (first_stage_loss, second_stage_loss), jit_compile=jit_compile)
    report = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: print(f"epoch {epoch + 1:2}  loss {logs['loss']:.3f}", flush=True)
    )
    model.fit(batches(random), epochs=EPOCHS, steps_per_epoch=steps, shuffle=False, callbacks=[report], verbose=0)


def evaluate(model, images, objects):
    found = model.predict(images, batch_size=len(images), verbose=0)
    detections = np.concatenate([found["boxes"], found["classes"][..., None]], -1, dtype="float32")
    nearest, iou = map(ops.convert_to_numpy, match(objects, detections))
    hits = np.sum((iou > 0.5) & (nearest[..., 4] == objects[..., 4]))
    return f"found {hits} of {iou.size} objects in new scenes, with {found['counts'].sum() - hits} false detections"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help=f"in each of {EPOCHS} epochs (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the scenes (default: %(default)s)")
    parser.add_argument("--jit-compile", action="store_true", help="compile the training step, even on a CPU")
    parser.add_argument("--save", type=Path, help="the .keras file to write (default: a temporary one)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be positive")
    if arguments.save and arguments.save.suffix != ".keras":
        parser.error("--save must end in .keras")

    keras.utils.set_random_seed(arguments.seed)
    random = np.random.default_rng(arguments.seed)
    trainer, detector = build_models()
    train(trainer, random, arguments.steps, arguments.jit_compile or "auto")

    scenes = make_scenes(random, 100)
    print(f"the fitted model {evaluate(detector, *scenes)}")
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.save or Path(folder) / "detector.keras"
        detector.save(path)
        print(f"the loaded model {evaluate(keras.saving.load_model(path), *scenes)}")


if __name__ == "__main__":
    main()
