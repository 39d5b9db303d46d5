"""Programs as data: they hold no address, so they can be stored. Nothing here needs LLVM.

steps ──> Assembler ──> Image ──> runtime.linker ──> addresses
(refs,    (records,     (words, and which of
 sizes)    formulas)     them await an address)
"""
