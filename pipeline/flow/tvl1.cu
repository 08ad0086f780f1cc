// Batched TV-L1: one block crops, solves and pools one pair of patches in on-chip memory.
// cpu.py implements the same algorithm: change both together. `read_kernel_source` defines
// PATCH_SIZE, POOLED_PATCH_SIZE and THREADS_PER_BLOCK.
//
// A thread processes pixels threadIdx.x + k * THREADS_PER_BLOCK of a level. Thread-private values
// stay in registers; the flow and the duals, which neighbors read, are copied to shared memory.

constexpr int AREA = PATCH_SIZE * PATCH_SIZE;
constexpr int PIXELS_PER_THREAD = AREA / THREADS_PER_BLOCK;
constexpr int POOL_SIZE = PATCH_SIZE / POOLED_PATCH_SIZE;

#define FOR_EACH_PIXEL(area)                                                \
  _Pragma("unroll") for (int k = 0, i = threadIdx.x; k < PIXELS_PER_THREAD; \
                         ++k, i += THREADS_PER_BLOCK)                       \
  if (i < (area))

__device__ inline float clamp_value(float value, float low, float high) {
  return fminf(fmaxf(value, low), high);
}

// Sample i of a size x size grid with spacing `step`, centered on (x, y) of a square, edge-padded
// image whose pixels are `pitch` values apart. Uses a triangle filter.
template <typename Pixel>
__device__ inline float resample_pixel(const Pixel* image, int source_size, int pitch, float x,
                                       float y, float step, int size, int i) {
  const float radius = fmaxf(step, 1.f), center = 0.5f * (size - 1);
  x += (i % size - center) * step;
  y += (i / size - center) * step;
  float sum = 0.f, weight_sum = 0.f;
  for (int row = (int)floorf(y - radius) + 1; row < y + radius; ++row) {
    const Pixel* line = image + min(max(row, 0), source_size - 1) * source_size * pitch;
    const float row_weight = radius - fabsf(row - y);
    for (int column = (int)floorf(x - radius) + 1; column < x + radius; ++column) {
      const float weight = row_weight * (radius - fabsf(column - x));
      sum += weight * line[min(max(column, 0), source_size - 1) * pitch];
      weight_sum += weight;
    }
  }
  return sum / weight_sum;
}

__device__ inline float resize_pixel(const float* image, int source_size, int pitch, int size,
                                     int i) {
  const float center = 0.5f * (source_size - 1);
  return resample_pixel(image, source_size, pitch, center, center, (float)source_size / size, size,
                        i);
}

__device__ inline float sample_bilinear(const float* image, int size, float x, float y) {
  const int left = (int)x, top = (int)y;
  const int right = left < size - 1, below = top < size - 1 ? size : 0;
  const float* corner = image + top * size + left;
  const float upper = corner[0] + (x - left) * (corner[right] - corner[0]);
  const float lower = corner[below] + (x - left) * (corner[below + right] - corner[below]);
  return upper + (y - top) * (lower - upper);
}

// Writes (pairs, POOLED_PATCH_SIZE, POOLED_PATCH_SIZE, 2) flow if `pooled`, else
// (pairs, PATCH_SIZE, PATCH_SIZE, 2) flow.
extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK, 3)
tvl1(const unsigned char* crops, const float* centers, const int* pairs, int crop_size, float step,
     const int* levels, int level_count, float limit, float coupling, float rate, int pooled,
     float2* output) {
  __shared__ float patches[2][AREA];
  __shared__ float second[AREA], summed[AREA];
  __shared__ float2 flow[AREA], dual_x[AREA], dual_y[AREA];

  for (int patch = 0; patch < 2; ++patch) {
    const long long crop = pairs[2 * blockIdx.x + patch];
    FOR_EACH_PIXEL(AREA) {
      patches[patch][i] = resample_pixel(crops + crop * crop_size * crop_size, crop_size, 1,
                                         centers[2 * crop], centers[2 * crop + 1], step, PATCH_SIZE,
                                         i);
    }
  }
  __syncthreads();

  float2 u[PIXELS_PER_THREAD], px[PIXELS_PER_THREAD], py[PIXELS_PER_THREAD];
  float first[PIXELS_PER_THREAD], gx[PIXELS_PER_THREAD], gy[PIXELS_PER_THREAD],
      residual[PIXELS_PER_THREAD], inverse[PIXELS_PER_THREAD];
  int column[PIXELS_PER_THREAD];

  for (int level = 0, previous_size = 0; level < level_count; ++level) {
    const int size = levels[3 * level], warp_count = levels[3 * level + 1];
    const int iteration_count = levels[3 * level + 2], area = size * size;
    FOR_EACH_PIXEL(area) {
      column[k] = i % size;
      first[k] = resize_pixel(patches[0], PATCH_SIZE, 1, size, i);
      second[i] = resize_pixel(patches[1], PATCH_SIZE, 1, size, i);
      u[k] = px[k] = py[k] = make_float2(0.f, 0.f);
      if (previous_size) {
        const float gain = (float)size / previous_size;
        u[k].x = gain * resize_pixel((const float*)flow, previous_size, 2, size, i);
        u[k].y = gain * resize_pixel((const float*)flow + 1, previous_size, 2, size, i);
      }
      dual_x[i] = dual_y[i] = px[k];
    }
    __syncthreads();

    for (int warp = 0; warp < warp_count; ++warp) {
      FOR_EACH_PIXEL(area) {
        const float target_x = column[k] + u[k].x, target_y = i / size + u[k].y;
        const float x = clamp_value(target_x, 0.f, size - 1),
                    y = clamp_value(target_y, 0.f, size - 1);
        const float warped = sample_bilinear(second, size, x, y);
        summed[i] = warped + first[k];
        residual[k] = warped - first[k];
        // A pixel warped outside the patch has no data term.
        inverse[k] = fmaxf(fabsf(target_x - x), fabsf(target_y - y)) <= 0.5f;
      }
      __syncthreads();
      FOR_EACH_PIXEL(area) {
        // Central differences of the two patches' mean, one-sided at the edges.
        const int left = column[k] > 0, right = column[k] < size - 1;
        const int above = i >= size, below = i < area - size;
        gx[k] = (summed[i + right] - summed[i - left]) * inverse[k] * (left & right ? .25f : .5f);
        gy[k] = (summed[i + below * size] - summed[i - above * size]) * inverse[k] *
                (above & below ? .25f : .5f);
        inverse[k] = -1.f / (gx[k] * gx[k] + gy[k] * gy[k] + 1e-6f);
        residual[k] -= gx[k] * u[k].x + gy[k] * u[k].y;
      }

      for (int iteration = 0; iteration < iteration_count; ++iteration) {
        FOR_EACH_PIXEL(area) {
          const float error = residual[k] + gx[k] * u[k].x + gy[k] * u[k].y;
          const float data_step = clamp_value(error * inverse[k], -limit, limit);
          const float2 left = column[k] > 0 ? dual_x[i - 1] : make_float2(0.f, 0.f);
          const float2 above = i >= size ? dual_y[i - size] : make_float2(0.f, 0.f);
          u[k].x += data_step * gx[k] + coupling * (px[k].x - left.x + py[k].x - above.x);
          u[k].y += data_step * gy[k] + coupling * (px[k].y - left.y + py[k].y - above.y);
          flow[i] = u[k];
        }
        __syncthreads();
        FOR_EACH_PIXEL(area) {
          const float2 right = column[k] < size - 1 ? flow[i + 1] : u[k];
          const float2 below = i < area - size ? flow[i + size] : u[k];
          const float ux = px[k].x + rate * (right.x - u[k].x);
          const float vx = px[k].y + rate * (right.y - u[k].y);
          const float uy = py[k].x + rate * (below.x - u[k].x);
          const float vy = py[k].y + rate * (below.y - u[k].y);
          const float scale = rsqrtf(fmaxf(ux * ux + uy * uy + vx * vx + vy * vy, 1.f));
          dual_x[i] = px[k] = make_float2(ux * scale, vx * scale);
          dual_y[i] = py[k] = make_float2(uy * scale, vy * scale);
        }
        __syncthreads();
      }
    }
    previous_size = size;
  }

  const long long pair = blockIdx.x;
  if (!pooled) {
    FOR_EACH_PIXEL(AREA) output[pair * AREA + i] = u[k];
    return;
  }
  const int cell = threadIdx.x;
  if (cell < POOLED_PATCH_SIZE * POOLED_PATCH_SIZE) {
    float2 sum = make_float2(0.f, 0.f);
    for (int j = 0; j < POOL_SIZE * POOL_SIZE; ++j) {
      const float2 value =
          flow[(cell / POOLED_PATCH_SIZE * POOL_SIZE + j / POOL_SIZE) * PATCH_SIZE +
               cell % POOLED_PATCH_SIZE * POOL_SIZE + j % POOL_SIZE];
      sum.x += value.x;
      sum.y += value.y;
    }
    output[pair * POOLED_PATCH_SIZE * POOLED_PATCH_SIZE + cell] =
        make_float2(sum.x / (POOL_SIZE * POOL_SIZE), sum.y / (POOL_SIZE * POOL_SIZE));
  }
}

// (channels, crops, source_size, source_size) to (crops, size, size, channels), with one thread per
// output value. Each is the mean of pool_size x pool_size samples that lie `step` pixels apart.
extern "C" __global__ void resample_crops(const unsigned char* planes, const float* centers,
                                            float step, int channel_count, int crop_count,
                                            int source_size, int size, int pool_size,
                                            unsigned char* output) {
  const int index = blockIdx.x * THREADS_PER_BLOCK + threadIdx.x;
  const int pixel = index / channel_count % (size * size);
  const int crop = index / channel_count / (size * size);
  if (crop >= crop_count) return;
  const long long plane = index % channel_count * crop_count + crop;
  float sum = 0.f;
  for (int j = 0; j < pool_size * pool_size; ++j) {
    const int row = pixel / size * pool_size + j / pool_size;
    const int column = pixel % size * pool_size + j % pool_size;
    sum += resample_pixel(planes + plane * source_size * source_size, source_size, 1,
                          centers[2 * crop], centers[2 * crop + 1], step, size * pool_size,
                          row * size * pool_size + column);
  }
  output[index] = (unsigned char)(sum / (pool_size * pool_size) + 0.5f);
}
