"""These are the terms that the site explains where they stand. A method, a verdict or a column goes by its name."""

TERMS = {
    "variant": "A variant is one quantized copy of the model. Quantizing stores each weight in fewer bits, which makes "
    "the file smaller and its answers a little less like the original's. In a name such as Q4_K_M, the digit is "
    "roughly the bits for each weight.",
    "reference": "The reference is the model as it was released. Every other file is compared with it.",
    "stock": "A stock file is what llama.cpp's own quantizer makes from one of its fixed recipes, such as Q4_K_M.",
    "tuned": "A tuned file is an ordinary GGUF or MLX file whose bits go to the tensors that were measured to need "
    "them, and whose rounding errors are made to cancel on sample text. It loads wherever others of its format do.",
    "existing": "Somebody else made this file, and it was measured here like the others.",
    "GGUF": "This is a GGUF file, which llama.cpp, Ollama and LM Studio load.",
    "safetensors": "This is a model folder in the compressed-tensors layout, which vLLM and transformers load. "
    "llama.cpp, Ollama and LM Studio do not.",
    "SINQ": "This is a model folder whose matrices have a scale for their rows and one for their columns. "
    "transformers runs it after quantmill.loader.load, and neither llama.cpp nor vLLM does.",
    "MLX": "This is a model folder for mlx-lm, on a Mac with Apple silicon.",
    "int8": "Each weight is rounded to an integer of 8 bits.",
    "fp8": "Each weight is rounded to a float of 8 bits.",
    "nvfp4": "Each weight is a float of 4 bits, with a scale for every 16 of them.",
    "mxfp4": "Each weight is a float of 4 bits, with a power of two as the scale for every 32 of them.",
    "rtn": "Each weight is rounded to the nearest level, with no calibration.",
    "gptq": "GPTQ rounds one column at a time, and changes the columns that are left so that they make up for it.",
    "awq": "AWQ scales up the columns whose inputs are large on sample text, so that rounding harms them less.",
    "adaptive": "Each layer has 4, 8 or 16 bits, by what it was measured to need.",
    "sinq": "SINQ balances a matrix's rows and columns before it rounds, with no calibration.",
    "asinq": "A-SINQ balances a matrix's rows and columns before it rounds, and suits the scales to sample text.",
    "baseline": "The baseline is the best that can be had without tuning: the lowest line through this catalog's "
    "stock and existing GGUFs, on a chart of log KLD against size. Between two files it is interpolated.",
    "interval": "Both files were scored on the same tokens, and the 95% interval comes from resampling whole "
    "documents. If it includes 1, this much text cannot tell the files apart.",
    "gates": "The gates are the limits that this catalog's config sets, such as a highest KLD.",
    "tail": "Half of the tokens have a KLD above the median, one in a hundred above p99, and one in a thousand above "
    "p99.9. The high ones show rare but large errors, which the mean hides.",
    "kld": "KLD, or Kullback-Leibler divergence, says how far a file's next-token probabilities are from the original "
    "model's. Lower is better, and 0 is identical. As a rule of thumb, below 0.01 is hard to tell from the original, "
    "up to 0.05 is a small loss, up to 0.2 a noticeable one, and more a heavy one. It depends on the text, so compare "
    "it only within one catalog. The range beside it is its 95% interval.",
    "top1": "This is how often the file's most likely next token is the original's too.",
    "bpw": "Bits per weight is the file's size divided by the model's number of weights. Most originals have 16.",
    "saved": "This is how much larger a file on the baseline would have to be for the same KLD over all texts. It is "
    "interpolated, and left out where there is no measurable difference or the baseline does not reach.",
    "ratio": "This is the file's KLD divided by the baseline's at its size, with its 95% interval. The baseline is the "
    "lowest line through this catalog's stock and existing GGUFs. Below 1 is better.",
    "dominated": "Another file for the same runtime is no larger than this one, and measurably closer to the original.",
    "fit": "The verdict is an estimate for the fullest device. Headroom leaves at least 15% of its memory free, fits "
    "leaves less, and tight fits with some builds of the runtime and not with others.",
    "headroom": "By the estimate, at least 15% of every device's usable memory stays free.",
    "fits": "By the estimate it fits, and less than 15% of a device's usable memory stays free.",
    "tight": "It fits only at the low end of the estimate, so it depends on the build of the runtime.",
    "does not fit": "Even the low end of the estimate is more than a device's usable memory.",
    "memory": "This is an estimate for all devices and the host together: the file, the cache and the runtime's "
    "working memory. A GiB is 1.07 GB. Files are given in GB, and memory is sold in GiB.",
    "usable": "The driver and the system keep a part: 0.75 GiB of a GPU, a quarter to a third of a Mac's memory, and "
    "about a tenth of other RAM. vLLM is taken to use 90% of a GPU.",
    "decode": "Decode is the speed of writing an answer, in tokens per second (t/s) for each user. People read about "
    "5 to 10. It falls as the context fills, so it is given for an empty and for a full one.",
    "prefill": "Prefill is the speed of reading your prompt before the answer starts, in tokens per second.",
    "ceiling": "This is the decode speed if only the memory's bandwidth counted. No runtime reaches it.",
    "longest": "This is the most tokens for each user with which the file surely fits, with no more of it in RAM.",
    "runtime": "The runtime is the program that loads the file and answers requests. Each reads its own format.",
    "context": "The context is how many tokens of conversation the model holds for each user. A token is about three "
    "quarters of an English word. You can write 32k for 32,768.",
    "sequences": "This many conversations, or sequences, are answered at the same time. Each needs its own cache.",
    "cache": "The cache holds what the model has read of each conversation, and grows with the context. f16 and bf16 "
    "keep 16 bits for each value, and f32 twice that. q8_0 and fp8 halve the memory, usually at little loss. The "
    "4-bit and 5-bit types save more and lose more. The KLDs on this page leave that loss out.",
    "ram": "This is the computer's own memory, which can hold what the GPU has no room for, at a lower speed. With it "
    "given, each file keeps as little there as it can, and the answer is the best file that is still fast enough.",
    "min_speed": "A better file is kept partly in RAM only if it then writes this many tokens per second with a full "
    "context. People read about 5 to 10, and a model that reasons first needs more.",
    "bandwidth": "Memory bandwidth mostly decides the decode speed. Two channels of DDR4 give about 50 GB/s, two of "
    "DDR5 about 90, and a server's twelve about 460. A GPU's is on its data sheet.",
    "tflops": "This is the device's dense FP16 rate, which mostly decides the prefill speed. If you leave it empty, "
    "that of the known device of this kind with the nearest bandwidth is taken.",
    "gpu_layers": "This is llama.cpp's -ngl, which counts the head as a layer. The rest run on the CPU from RAM, much "
    "slower. Leave it empty to have it follow the file and the hardware.",
    "cpu_experts": "A mixture of experts reads only a few of its experts for each token, so they are the cheapest part "
    "to keep in RAM. The experts of this many layers stay there. Leave it empty to have it follow the file and the "
    "hardware.",
    "Flipped": "This share of the task's items went from right to wrong, or from wrong to right, against the original.",
}

COMMAND_FLAGS = {
    "-m": "names the file",
    "--mmproj": "names the projector, with which the model reads images",
    "-hf": "downloads the file from this repository on Hugging Face",
    "-hff": "names the file in that repository",
    "--host": "lets only this machine reach the server",
    "--port": "is the port that the server listens on",
    "-c": "is the context of all users together",
    "-np": "is the number of users at once",
    "-ngl": "is the number of layers on the GPU, where 999 means all",
    "-fa": "turns on flash attention, which saves memory",
    "-ts": "gives each GPU its number of layers",
    "-ctk": "is the type of the cache's keys",
    "-ctv": "is the type of the cache's values",
    "--n-cpu-moe": "keeps the experts of this many layers in RAM",
    "--ctx-checkpoints": "limits the copies of each conversation that are kept in RAM to go back to",
    "--cache-ram": "limits the RAM for earlier conversations to what is left, in MiB",
    "--max-model-len": "is the context of each user",
    "--max-num-seqs": "is the number of users at once",
    "--tensor-parallel-size": "is the number of GPUs that share each layer",
    "--kv-cache-dtype": "is the type of the cache",
    "--model": "names the folder, or its repository on Hugging Face",
    "--decode-concurrency": "is the number of users at once",
    "--prompt-concurrency": "is the number of prompts that are read at once",
    "--prefill-step-size": "is the number of a prompt's tokens that are read at once",
    "--prompt-cache-bytes": "limits the caches of current and earlier conversations to the memory that is left",
}
