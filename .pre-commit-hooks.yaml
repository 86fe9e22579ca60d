- id: qbisect-gate
  name: qbisect gate
  description: Check that a quantized ONNX model has not lost accuracy.
  entry: qbisect gate --quiet
  language: python
  files: (\.onnx(\.data)?|(^|/)qbisect\.toml)$
  pass_filenames: false
