#include "textflag.h"

// func Lines(address uintptr, n, stride int)
TEXT ·Lines(SB), NOSPLIT, $0-24
	MOVQ address+0(FP), AX
	MOVQ n+8(FP), BX
	MOVQ stride+16(FP), CX

next:
	PREFETCHT0 (AX)
	ADDQ       CX, AX
	DECQ       BX
	JG         next
	RET
