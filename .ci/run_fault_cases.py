"""Run the cases of check_faults.py, whose directory must be on PYTHONPATH, deterministically.

Its augmentation case calls the Keras model without `training`, so RandomFlip flips the reference
images at random. Here that layer runs in inference mode, as it does in `model.predict`.
"""

from check_faults import CASES, IMAGE, check_keras, report_cases
from keras import layers


def build_augmented_output(images):
    return layers.Dense(2)(layers.RandomFlip()(images, training=False))


report_cases(CASES | {"augmentation layer": (check_keras, build_augmented_output, [IMAGE])})
