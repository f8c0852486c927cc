//! Naming the setting that sizes a program's thread pool.

/// Parts of a library's or an image's name, and the setting, with N for the number. Servers come
/// before the libraries that they load.
const SETTINGS: [(&[&str], &str); 6] = [
    (
        &["tritonserver"],
        "in Triton's config.pbtxt, set the parameter intra_op_thread_count (ONNX Runtime) or \
         INTRA_OP_THREAD_COUNT (PyTorch) so that all instances together have N",
    ),
    (
        &["libllama", "libggml", "llama.cpp", "llama-cpp"],
        "pass llama.cpp --threads N, or set LLAMA_ARG_THREADS=N",
    ),
    (
        &["onnxruntime"],
        "set intra_op_num_threads = N in ONNX Runtime's session options, which also stops it pinning \
         threads; only recent releases read ORT_INTRA_OP_NUM_THREADS",
    ),
    (
        &["libtorch", "pytorch"],
        "set OMP_NUM_THREADS and the DataLoader's num_workers so that all of PyTorch's ranks together have N",
    ),
    (&["libtensorflow", "tensorflow"], "set TF_NUM_INTRAOP_THREADS=N"),
    (&["libgomp", "libomp", "libiomp", "libopenblas", "libmkl"], "set OMP_NUM_THREADS=N"),
];

/// Words the advice for running this many threads. `clues` are the process's mapped files and its
/// image's name.
pub fn setting_for(clues: &str, threads: usize) -> String {
    let known = SETTINGS.iter().find(|(names, _)| names.iter().any(|name| clues.contains(name)));
    let setting = known.map_or("size its thread pools to N", |(_, setting)| setting);
    setting.replace(" N", &format!(" {threads}")).replace("=N", &format!("={threads}"))
}
