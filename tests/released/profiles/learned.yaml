# Learned from 2 s of ml/onnx/c0. It has not been measured:
# `temper profile refine --try` shows whether it helps.
version: 1
name: "learned"
groups:
  # 3 threads wanting 3.00 CPUs: far busier than the rest.
  - name: "hot"
    names: ["infer"]
    hottest: 3
    class: exclusive
