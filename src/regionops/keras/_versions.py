"""What differs between the supported releases of Keras. Importing this refuses an older one."""

import keras

from regionops.frameworks.releases import check_floor

check_floor("Keras", keras.__version__, "3.5")
if keras.backend.backend() == "torch":  # before that, its convolution pads "same" unlike any other backend's
    check_floor("Keras", keras.__version__, "3.9", "regionops on the torch backend")
