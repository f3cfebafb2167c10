"""Count what compiled blocks would cost on a GPU, with no GPU. No kernel runs, so nothing here is a timing.

Blocks are diffusers' own, at real size and with a batch of one. FLUX and Qwen-Image have 4096 + 512 tokens, and Wan has
33,600 + 512. Every method goes through `dqc.compile_blocks` and real Inductor. dqc's plan decides which layers are
quantized, for torchao too, which leaves modulation in BF16 because that moves less. Each of dqc's layers gets the
backend that is expected to win, and attention is torch's flash kernel.

launches      All of a block's, matmuls and attention included.
megabytes     What is read and written outside matmuls and attention. A kernel pays once for each tensor that it reads,
              and once for each that it writes. A second pass over a row is taken to hit the cache, and between kernels
              no cache is assumed.
spills        The bytes of stack that a thread needs, summed over the Triton launches. Of the configurations that
              Inductor would time, the first that does not spill is taken.
instructions  A kernel's machine instructions, times its threads, over its values. For a kernel that loops along a row,
              that is an upper bound. A block's figure is that of the kernel that moves the most bytes. At about 30, a
              quantizer on an H100 would be as fast as memory.
"""
