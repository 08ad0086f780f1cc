// Crops square regions from an 8-bit 4:2:0 frame and converts their colors, as YuvPlanes does on
// the CPU. THREADS_PER_BLOCK is defined by `read_kernel_source`.

__device__ inline float transform_color(const float* row, float first, float second, float third) {
  const float value = row[0] * first + row[1] * second + row[2] * third + row[3];
  return floorf(fminf(fmaxf(value + 0.5f, 0.f), 255.f));
}

// One thread per output pixel. `corners` are in the upright, edge-padded frame; `width` and
// `height` are those of the decoded frame. The first three rows of the 4x4 `matrix` map YUV to RGB,
// and its last row maps RGB to gray. `output` is (crops, size, size) if `gray`, else (rgb, crops,
// size, size).
extern "C" __global__ void crop_regions(const unsigned char* luma, const unsigned char* chroma_u,
                                        const unsigned char* chroma_v, int luma_pitch,
                                        int chroma_pitch, int chroma_step, int width, int height,
                                        int quarter_turns, int mirrored, const int* corners,
                                        int crop_count, int size, const float* matrix, int gray,
                                        unsigned char* output) {
  const long long index = (long long)blockIdx.x * THREADS_PER_BLOCK + threadIdx.x;
  const long long pixel_count = (long long)crop_count * size * size;
  if (index >= pixel_count) return;
  const int crop = index / (size * size), pixel = index % (size * size);
  const int column = corners[2 * crop] + pixel % size, row = corners[2 * crop + 1] + pixel / size;

  int x = quarter_turns % 2 ? row : column, y = quarter_turns % 2 ? column : row;
  if ((quarter_turns == 1 || quarter_turns == 2) != (mirrored != 0)) x = width - 1 - x;
  if (quarter_turns >= 2) y = height - 1 - y;
  x = min(max(x, 0), width - 1);
  y = min(max(y, 0), height - 1);

  const int chroma = y / 2 * chroma_pitch + x / 2 * chroma_step;
  float rgb[3];
  for (int channel = 0; channel < 3; ++channel) {
    rgb[channel] = transform_color(matrix + 4 * channel, luma[y * luma_pitch + x],
                                   chroma_u[chroma], chroma_v[chroma]);
    if (!gray) output[channel * pixel_count + index] = (unsigned char)rgb[channel];
  }
  if (gray) output[index] = (unsigned char)transform_color(matrix + 12, rgb[0], rgb[1], rgb[2]);
}
