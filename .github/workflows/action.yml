name: The gate action
on:
  pull_request:
    paths: [action.yml, .github/workflows/action.yml]
permissions:
  contents: read
jobs:
  demo:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install . && qbisect demo -o demo && qbisect recalibrate demo/model.onnx --layers L7
      - uses: ./
        with:
          model: demo/model.onnx
          quantized: demo/model.recal.onnx
          data: demo/model.data.npz
