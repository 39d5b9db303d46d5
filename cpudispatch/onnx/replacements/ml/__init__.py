"""The domain `ai.onnx.ml`, which the converters of scikit-learn, XGBoost and LightGBM write.

Its specification leaves much open, above all for two classes. There we give what ONNX Runtime gives, since
the converters are written against it.
"""

from . import features, linear, maps, svm, trees  # noqa: F401
