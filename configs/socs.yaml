# Chip name: Hexagon Tensor Processor generation, and the peak memory bandwidth where it is known.
SM8350: {htp: 68}
SA8295: {htp: 68}
QCM6490: {htp: 68}
SM8450: {htp: 69}
SM8475: {htp: 69}
SXR2230P: {htp: 69}
SM8550: {htp: 73}
SC8380XP: {htp: 73}
SA8255: {htp: 73}
QCS9100: {htp: 73}
SSG2115P: {htp: 73}
SSG2125P: {htp: 73}
SXR1230P: {htp: 73}
SM8650: {htp: 75}
SM8750: {htp: 79, memory_gb_per_second: 84.8}
SXR2330P: {htp: 79}
SM8850: {htp: 81}
SM8845: {htp: 81}
SA8797: {htp: 81}
SAR2230P: {htp: 81}
SW6100: {htp: 81}
