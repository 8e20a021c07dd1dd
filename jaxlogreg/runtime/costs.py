"""The thresholds for speed and memory, each with its reason.

A number here chooses between ways to compute the same result, so no value of it can make a result wrong. Thresholds on
which correctness depends stand beside the code that they guard. The values are rough. They were chosen on two cores of
a server CPU. An accelerator's training runs and blocks follow times on an H100, and its other values are estimates.
"""

from typing import NamedTuple

# Where a pass runs, and in blocks of what size
# ---------------------------------------------

# A call may hold this much host memory beside X. It works in turns when it would need more.
HOST_BUDGET_BYTES = 1 << 30

# On an accelerator it may hold this share of the memory that is free. The rest is for passes, and for fragmentation.
SHARE_OF_FREE_MEMORY = 1 / 4

# Compiling a pass takes some tenths of a second, so XLA must save this much on each pass to be used.
SECONDS_WORTH_COMPILING = 0.008

# A pass that runs only once must save as much as this many passes of an ordinary fit would.
PASSES_IN_A_FIT = 15

# Less work than this takes longer to hand to another thread than to do.
SECONDS_WORTH_A_THREAD = 0.001

# A block of this size fills an accelerator, and larger ones were no faster on an H100.
ACCELERATOR_BLOCK_BYTES = 1 << 27

# A block of this size stays in a core's cache between the two products of a pass.
CPU_BLOCK_BYTES = 1 << 18

# NumPy's blocks are larger, since each one costs some calls of Python.
NUMPY_BLOCK_BYTES = 1 << 22

# This many logits, and NumPy's temporary arrays of their size, stay in cache.
NUMPY_BLOCK_LOGITS = 1 << 16

# Each block has a fixed cost, so no block has fewer rows than this. XLA's blocks on a CPU are a multiple of it.
LEAST_BLOCK_ROWS = 16

# A block in NumPy also costs some calls of Python, and so has at least this many rows.
LEAST_NUMPY_BLOCK_ROWS = 256

# However narrow X is, a product with one vector on a CPU takes at most this many rows at once.
MOST_VECTOR_BLOCK_ROWS = 2048

# A matrix product on a CPU needs this many rows to be efficient, even if they do not fit in cache.
MATRIX_BLOCK_ROWS = 1024

# With this many logits for each row and at most this many columns, a block is mostly logits, and has fewer rows.
MANY_LOGITS = 256
FEW_COLUMNS_BESIDE_MANY_LOGITS = 32
MANY_LOGITS_BLOCK_ROWS = 256

# Each block adds a whole Gram matrix to the sum. To repay that it has twice the matrix's order in rows, within limits.
LEAST_GRAM_BLOCK_ROWS = 1024
MOST_GRAM_BLOCK_ROWS = 4096

# To bound a block's memory on a CPU, its members hold at most this many logits and Gram vectors' entries.
MOST_CPU_BLOCK_CELLS = 1 << 23

# A `vmap` around a traced call multiplies the memory of a block unseen. So an accelerator's blocks leave room for this
# many members, but are not cut below this many rows for that reason.
ASSUMED_VMAP_MEMBERS = 16
LEAST_TRACED_BLOCK_ROWS = 8192

# A pass takes its members in groups. A group has at most this many logits for each row, which leaves room for rows.
MOST_NUMPY_GROUP_LOGITS = 128
MOST_XLA_GROUP_LOGITS = 1024

# To bound a group's memory on a CPU, its Gram matrices have at most this many cells.
MOST_CPU_GROUP_CELLS = 1 << 22

# On an accelerator they have at most this many bytes, and at most one of this many parts of its memory.
MOST_ACCELERATOR_GROUP_BYTES = 1 << 30
ACCELERATOR_GROUPS_IN_THE_MEMORY = 32

# Passes are compiled for only these numbers of members, so that sweeps of any size share programs.
MEMBERS_IN_A_PROGRAM = (256, 64, 16, 4)

# Padding a group to one of those sizes wastes arithmetic, so it may multiply the members by only this much.
PADDING_FACTOR = 1.25

# A small group is bound by memory, so it may gain this many logits more, up to this multiple of its members.
FREE_PADDING_LOGITS = 32
MOST_PADDING_FACTOR = 3

# Up to this width, members share each row's outer product, and their Gram matrices are one matrix product.
NARROW_GRAM_COLUMNS = 12

# Up to this width, a row's product with a vector costs less than its loss, and is fused with it.
NARROW_PRODUCT_COLUMNS = 64

# BLAS multiplies vectors by a matrix in tiles of this many, and a part of a tile can cost more than a whole one.
# That matters for at most so few vectors, and a matrix of at least so many cells.
VECTORS_IN_A_TILE = 4
FEW_VECTORS = 32
CELLS_WORTH_ARRANGING_A_PRODUCT = 1 << 16

# A matrix product first copies the matrix. If that stays in cache, fewer vectors than a tile are quicker one by one.
BYTES_IN_THE_LAST_CACHE = 1 << 23

# With this many columns, X times a few vectors is a quarter quicker than those vectors times its transpose.
COLUMNS_WORTH_TRANSPOSING = 256

# A host X up to this size is centred once, in a copy, and not in each block of each pass.
MOST_BYTES_TO_COPY = 1 << 25

# NumPy is slow along rows this short, so a copy of such an X is stored by columns.
NARROW_ROW_COLUMNS = 16

# An X that is small enough to be one block is stored by columns up to this width.
NARROW_ROW_COLUMNS_IN_ONE_BLOCK = 64

# The centred copy is made about this many cells at a time, and at least this many rows, so temporaries stay small.
CELLS_COPIED_AT_ONCE = 1 << 15
LEAST_ROWS_COPIED_AT_ONCE = 64

# The copy is dense, so a coded X is copied only if that multiplies the numbers stored for a row by at most this.
MOST_GROWTH_OF_A_CODED_COPY = 2

# Some rows of an X that is stored by columns must be copied to be lent to XLA. Above this size X is lent whole.
MOST_BYTES_LENT_IN_PARTS = 1 << 25

# Cutting fewer cells than this into blocks would cost more than the pass does.
MOST_CELLS_IN_ONE_HOST_BLOCK = 1 << 19

# In that count a logit stands for this many cells, since its loss takes several operations.
CELLS_FOR_A_LOGIT = 16

# Under `vmap`, the usual median of fewer rows than this would cost as much as several passes.
FEW_ROWS_FOR_A_MEDIAN = 1000

# The median of such an X is taken over only this many evenly spaced rows, which are cheap to sort.
ROWS_IN_A_CHEAP_MEDIAN = 15

# If some rows have no weight, the others are copied to take their median, so at most this many are used.
MOST_ROWS_COPIED_FOR_A_MEDIAN = 64

# A minibatch up to this size is gathered as one block, which XLA shares among the cores.
MOST_CELLS_IN_ONE_BATCH_BLOCK = 1 << 22

# Up to this many rows times parameters, a traced fit has no loop over blocks, and so compiles sooner.
MOST_CELLS_IN_ONE_TRACED_BLOCK = 1 << 19

# A stream's chunks are regrouped to this size, which hides the cost of each call and holds little memory.
CELLS_IN_A_CHUNK = 1 << 22

# For sparse rows this short a loop over entries is faster, since the processor mispredicts each row's end.
SHORT_SPARSE_ROW_ENTRIES = 8

# Above this density, BLAS sums a Gram matrix sooner than SciPy's sparse product does.
DENSITY_FOR_A_DENSE_GRAM = 0.1

# Copying a smaller array to XLA is as good as free.
BYTES_WORTH_BORROWING = 1 << 20

# Exact fits: the method and the preconditioner
# ---------------------------------------------

# Up to this many parameters, the Hessian of a sample costs less than a pass.
CHEAP_HESSIAN_PARAMETERS = 256

# Newton's method is the default up to this many rows, and this many multiplications to sum and factorise a Hessian.
# Within both limits a Hessian at every step costs little.
MOST_ROWS_FOR_NEWTON = 50_000
MOST_MULTIPLICATIONS_FOR_NEWTON = 1e9

# L-BFGS remembers this many pairs. A sweep of tiny members keeps fewer, because there the pairs are most of the work.
LBFGS_PAIRS = 10
LBFGS_PAIRS_FOR_TINY_MEMBERS = 4
TINY_MEMBER_PARAMETERS = 32

# L-BFGS measures its preconditioner again if the gap has not fallen tenfold in this many steps. A preconditioner that
# is more expensive to measure is kept for longer.
STEPS_UNDER_A_CHEAP_PRECONDITIONER = 3
STEPS_UNDER_AN_EXPENSIVE_PRECONDITIONER = 10

# A sample needs at least this many rows for each column of the Gram matrix that is summed on it.
SAMPLED_ROWS_FOR_EACH_COLUMN = 8

# A sample may always have this many rows, if its Gram matrix takes at most this many multiplications.
CHEAP_SAMPLE_ROWS = 20_000
CHEAP_SAMPLE_MULTIPLICATIONS = 2e8

# A sample of one row in this many is cheap beside a pass.
ROWS_FOR_EACH_FREE_SAMPLED_ROW = 200

# A sample of tall data, or of a stream, grows only to this many cells.
MOST_SAMPLE_CELLS = 10**7

# A row in a stream's sample counts as this many columns wider than it is, which limits the sample of narrow rows.
STREAM_SAMPLE_EXTRA_COLUMNS = 100

# In a sweep, a proximal step under the Hessian costs each member some factorisations, so the sample is larger.
PROXIMAL_SAMPLE_ROWS_PER_PARAMETER = 14

# Each member of a sweep may have to sum a preconditioner, so the sample is limited to the larger of these two sizes.
SWEEP_SAMPLE_ROWS = 2048
SWEEP_SAMPLE_ROWS_PER_FEATURE = 20

# With fewer rows than this for each one in the sample, the sample's error costs more steps than it saves work.
ROWS_FOR_EACH_SAMPLED_ROW = 2.5

# With fewer sampled rows for each feature, a fit to the sample is too far off to be a useful start.
PILOT_ROWS_FOR_EACH_FEATURE = 30

# For a cheaper Hessian, a float32 copy of X costs more than it saves.
MULTIPLICATIONS_WORTH_FLOAT32 = 1e6

# For a cheaper pass or step, NumPy's algebra between passes costs less than compiling the solver's loop.
MULTIPLICATIONS_WORTH_A_COMPILED_LOOP = 1e7

# With fewer logits for each row, an accelerator waits for the bytes of X at any precision.
LOGITS_WORTH_BFLOAT16 = 32

# With this many parameters, each factorisation in an exact proximal step costs several passes.
EXPENSIVE_FACTOR_PARAMETERS = 700

# With fewer rows for each column, each proximal step changes many signs, and so needs many factorisations.
WELL_DETERMINED_ROWS_PER_COLUMN = 10

# With fewer rows for each column, ten times as many passes cost less than FISTA on each step's model.
EXPENSIVE_PASS_ROWS_PER_COLUMN = 100

# At this relative gap few coefficients still change sign, so exact steps under the Hessian have become cheap.
GAP_OF_SETTLED_SIGNS = 1e-6

# This many proximal steps under a diagonal cost about as much as a whole fit under the Hessian.
MOST_STEPS_UNDER_A_DIAGONAL = 1500

# Below this many parameters, the cost of an exact proximal step is mostly calls of Python.
SMALL_PROXIMAL_PARAMETERS = 64

# Beyond this value of members x √parameters, one run of FISTA for all the members beats their exact steps.
SIZE_WORTH_ONE_FISTA = 1000

# The iterations of FISTA on a huge model cost more than passes. So iterations x parameters is limited to the first
# number, and the resulting limit on iterations is kept between the other two.
FISTA_PARAMETER_UPDATES = 1e7
LEAST_FISTA_LIMIT = 50
MOST_FISTA_ITERATIONS = 3000

# FISTA checks for convergence after this many iterations, because an accelerator has to stop and report at each check.
FISTA_ITERATIONS_BETWEEN_CHECKS = 5

# Each active bound costs conjugate gradients about one iteration, so with more than this they are too slow.
MOST_ACTIVE_BOUNDS = 32

# With fewer parameters, the factorisations of an exact step within bounds cost less than conjugate gradients.
PARAMETERS_WORTH_CONJUGATE_GRADIENTS = 300

# A compiled loop returns to Python this often, so that Ctrl-C is noticed.
SECONDS_IN_A_COMPILED_LOOP = 0.25

# Exact fits: working sets, and the span of the rows
# --------------------------------------------------

# With fewer columns, a working set saves nothing.
COLUMNS_WORTH_A_WORKING_SET = 128

# With this many rows for each parameter, a dense fit takes about as few passes as checking a working set would.
TALL_ROWS_PER_PARAMETER = 20

# A working set may always gain this many columns at once, since each new set costs a pass over all of X.
LEAST_WORKING_SET_GROWTH = 32

# A working set of a very wide X may gain one column in this many at once.
COLUMNS_FOR_EACH_ADDED_COLUMN = 50

# When a pass is quicker than this a new working set is cheap, so a set takes few columns beyond the likely ones.
SECONDS_OF_A_CHEAP_WORKING_SET = 1e-3

# On a device each size of working set is compiled, so the sizes are powers of two from this one up.
LEAST_COMPILED_WORKING_SET = 64

# Finding the span of this many rows costs about as much as a fit of two classes does without it.
SPAN_ROWS_FOR_ONE_OUTPUT = 1024

# The span of more rows costs too much, however many classes and members share it.
MOST_SPAN_ROWS = 2048

# Finding the span copies X in float64, so X may have at most this many cells.
MOST_SPAN_CELLS = 1 << 25

# If a pass in the span takes more multiplications, an accelerator is quicker on all the columns.
MOST_SPAN_MULTIPLICATIONS_ON_THE_HOST = 3e7

# Each bounded column adds a direction to the span, and costs guesses at which bounds are active.
MOST_BOUNDED_SPAN_COLUMNS = 256

# Up to this many parameters, an exact Newton step costs less than conjugate gradients.
CHEAP_FACTOR_PARAMETERS = 64

# Exact fits: principal components that many fits share
# -----------------------------------------------------

# With fewer columns, a Hessian for each fit costs little.
COLUMNS_WORTH_COMPONENTS = 100

# Components cost more steps than a Hessian does. They pay if its rows times the columns are this many times N.
HESSIAN_WORTH_COMPONENTS = 60

# For a single binary target a Hessian is quicker up to this many columns, or from this many rows for each column.
COLUMNS_FOR_ONE_HESSIAN = 320
ROWS_PER_COLUMN_FOR_ONE_HESSIAN = 5

# With one component for this many rows, applying them costs a small share of a pass. Their number has limits too.
ROWS_FOR_EACH_COMPONENT = 14
LEAST_COMPONENTS = 64
MOST_COMPONENTS = 1024

# The components of tall data are found on a sample, of at least this many rows.
LEAST_ROWS_FOR_COMPONENTS = 4096

# A fit that needs more steps than these gives up the components, and goes on with a preconditioner of its own.
MOST_NEWTON_STEPS_UNDER_COMPONENTS = 40
MOST_LBFGS_STEPS_UNDER_COMPONENTS = 200

# So does one whose Newton step needs more iterations of conjugate gradients than both of these allow. The second is
# about what a Hessian costs.
ITERATIONS_UNDER_COMPONENTS = 100
ITERATIONS_FOR_EACH_COLUMN = 0.2

# Sweeps of exact fits, and their scores
# --------------------------------------

# This many logits for each row make a matrix product run at full speed. Beyond that, warm starts gain more.
STAGE_LOGITS_ON_A_CPU = 64

# Newton-CG gains much from a near start, so its path is cut into between these numbers of stages. Within that range
# a stage has as many logits for each row as make its products efficient.
LEAST_STAGES_UNDER_NEWTON_CG = 3
MOST_STAGES_UNDER_NEWTON_CG = 8
STAGE_LOGITS_UNDER_NEWTON_CG = 16

# An iteration of conjugate gradients holds Python's lock for about this long, which limits the threads worth having.
SECONDS_OF_PYTHON_IN_AN_ITERATION = 1e-4

# An accelerator's products need more logits for each row to reach their full speed.
STAGE_LOGITS_ON_AN_ACCELERATOR = 256

# Stages under L1 are narrower on a CPU, since a warm start also has most of the signs right.
STAGE_LOGITS_UNDER_L1 = 12

# Stages on a working set are narrower still, since each further strength adds columns to the set.
STAGE_LOGITS_WITH_A_WORKING_SET = 4

# If a pass is cheap, a wider working set matters less than sharing Python's cost for a stage.
STAGE_LOGITS_WITH_A_CHEAP_WORKING_SET = 8

# The exact fits to an X of up to this many cells cannot fill the cores, so a few such layers go side by side.
MOST_CELLS_IN_LAYERS_SIDE_BY_SIDE = 1 << 23
MOST_LAYERS_AT_ONCE = 4

# Checking that a fold's columns are independent needs a Gram matrix, so only this many folds are checked at once.
FOLDS_CHECKED_AT_ONCE = 8

# Resamples are drawn about this many rows at a time, so that the temporary arrays stay small.
RESAMPLED_ROWS_AT_ONCE = 1 << 15

# When a pass is quicker than this, most of a step's time goes on calls of Python.
SECONDS_OF_A_CHEAP_PASS = 1e-3

# With fewer settings in a stage, a rough fit to each fold costs as many passes as it saves.
SETTINGS_WORTH_A_ROUGH_FIT = 4

# If splits train on a larger share of the rows, it is quicker for them to share each pass.
SHARE_OF_ROWS_WORTH_COPYING = 1 / 4

# A split that is solved alone pays about this much Python for each step, so a cheaper pass is shared.
SECONDS_WORTH_A_SEPARATE_FIT = 3e-4

# A cheaper Hessian is simply summed for each setting of leave-one-out.
MULTIPLICATIONS_WORTH_A_SHARED_BASIS = 1e8

# Leave-one-out allows this much memory for each logit of each fit, which limits how many fits share a basis.
LEAVE_ONE_OUT_BYTES_PER_LOGIT = 64

# Up to this many classes, arithmetic on each pair of classes is quicker than a call of LAPACK for each row.
FEW_CLASSES = 6

# If the fits use a smaller share of the columns, as under L1, they are scored on a copy of those.
SHARE_OF_COLUMNS_WORTH_COPYING = 1 / 8

# The targets of `fit_many` are scored this many at a time, since ranking holds all their logits.
FITS_SCORED_AT_ONCE = 64

# This many logits stay in cache while they are ranked.
LOGITS_RANKED_AT_ONCE = 1 << 20

# Ranking fewer rows takes less time than handing them to another thread.
RANKED_ROWS_WORTH_A_THREAD = 10_000


class Work(NamedTuple):
    """The size of a pass over some rows, from which its time is estimated."""

    rows: int
    width: int  # the numbers stored for a row
    outputs: int = 1  # the logits computed for a row, for each member
    members: int = 1
    gram: int = 0  # the length of the vector that each row adds to a Gram matrix
    layout: str = "dense"  # or "sparse", or "coded"
    once: bool = False  # whether the pass runs once in a fit, and not at each step

    def seconds(self) -> float:
        """Return roughly how long the pass takes in NumPy, on one core."""
        products = self.outputs * self.width * (0.05 if self.layout == "dense" else 2) + 0.02 * self.gram**2
        return 1e-9 * self.rows * (self.members * (20 * self.outputs + products) + 0.6 * self.width)

    def seconds_lost_in_numpy(self) -> float:
        """Return roughly how much longer NumPy takes than XLA on a CPU, because it does not fuse operations."""
        if self.layout == "sparse" or self.gram > NARROW_GRAM_COLUMNS:  # SciPy's and BLAS's products are the faster
            return 0.0
        outputs = self.outputs * self.members
        return 1e-9 * self.rows * (15 * outputs + self.width * (0.3 if self.layout == "dense" else outputs))


# Training runs
# -------------

# A segment of steps returns to the host this often, which then costs a few hundredths of the time.
SEGMENT_SECONDS = 0.05

# An accelerator stands idle for some milliseconds between segments, so its segments are longer.
SEGMENT_SECONDS_ON_AN_ACCELERATOR = 0.1

# No segment is longer than this, so that Ctrl-C is noticed and a checkpoint is written in time.
LONGEST_SEGMENT_SECONDS = 0.5

# A part that ends at an evaluation or an epoch is seldom cut short, so it may be this long.
LONGEST_PART_SECONDS = 0.2

# Other parts are short, since a run that ends inside one still goes through all its steps.
SHORTEST_PART_SECONDS = 0.005

# A part ends with a copy of the parameters, and takes at least this many times as long as that copy.
PART_OVER_SNAPSHOT_SECONDS = 20

# What the host and the program spend on a part, beside its steps and its snapshot.
SECONDS_BETWEEN_PARTS = 2e-5

# These limit the work that is wasted at the end of a short run, whatever the estimates of time say.
MOST_STEPS_IN_A_PART = 1024
MOST_STEPS_IN_A_PART_ON_AN_ACCELERATOR = 256
MOST_PARTS_IN_A_SEGMENT = 256

# A segment's row numbers or sparse entries, and its snapshots, each hold at most this many numbers.
MOST_CELLS_IN_A_SEGMENT = 1 << 22

# A device packs sparse batches a part at a time. Packing needs several arrays of this many entries.
MOST_ENTRIES_IN_A_PART = 1 << 20

# Runs are split among calls only while each call's step takes this long. Below that, a step's overhead dominates.
SECONDS_WORTH_A_CALL = 30e-6
SECONDS_WORTH_A_CALL_ON_AN_ACCELERATOR = 200e-6

# Runs are split among calls only if a call then takes at most this share of its time. Few logits wait for X anyway.
SHARE_OF_TIME_WORTH_A_CALL = 0.75

# If the runs of one seed have a shorter step than this on a CPU, one call for all the seeds is the quicker.
SECONDS_WORTH_SEPARATING_SEEDS = 60e-6

# A run's estimated memory on a CPU allows for a block of this many rows.
ROWS_IN_A_STEPS_BLOCK_ON_A_CPU = 4096

# The logits and the state of more runs than this no longer stay in a core's cache.
MOST_RUNS_IN_A_CALL_ON_A_CPU = 128

# A step's heavy work is in XLA's own library. At this level the rest runs as fast, and compiles a fifth sooner.
OPTIMISATION_LEVEL_OF_STEPS = 1

# More threads than this mostly wait for Python's lock.
MOST_TRAINING_THREADS = 8

# With this many logits for each row, a CPU's matrix products are near their full speed.
LOGITS_FOR_A_FAST_PRODUCT = 32

# Up to this many logits for each row, a dense pass waits for X's bytes, and costs hardly more than for one.
LOGITS_BOUND_BY_MEMORY = 16

# One call evaluates at most this many logits for each row. A last call is padded to that size, which is then wasted.
EVALUATED_LOGITS_ON_A_CPU = 640
EVALUATED_LOGITS_ON_AN_ACCELERATOR = 1024

# If runs may stop early a CPU's calls are smaller, since the few runs that remain would be padded to the full size.
EVALUATED_LOGITS_AS_RUNS_STOP = 128

# Sparse entries are packed into batches this many at a time, so that NumPy's temporary arrays stay in cache.
ENTRIES_PACKED_AT_ONCE = 1 << 16

# A sparse batch has room for this many standard deviations above the mean, so that later ones hardly ever recompile.
DEVIATIONS_OF_EXTRA_ROOM = 6

# A scan under `solve` has at most this many steps, whose intermediate values reverse-mode autodiff holds together.
MOST_STEPS_IN_A_TRACED_SCAN = 256


class Speeds(NamedTuple):
    """The nanoseconds that each piece of a training step takes."""

    step: float  # whatever its size
    cell: float  # to read one number of X for a product
    logit: float
    dense_multiplication: float
    sparse_multiplication: float
    update: float  # of one parameter
    copy: float  # of one parameter


CORE_SPEEDS = Speeds(3000, cell=0.3, logit=3, dense_multiplication=0.02, sparse_multiplication=0.7, update=1.5, copy=3)
H100_SPEEDS = Speeds(
    20_000, cell=2e-3, logit=3e-3, dense_multiplication=5e-6, sparse_multiplication=1e-2, update=1.5e-2, copy=3e-3
)


class StepWork(NamedTuple):
    """The size of one run's step, from which its time in XLA is estimated."""

    whole_pass: Work  # over all the rows
    batch_rows: int
    parameters: int
    updated_parameters: int  # in each step; fewer than all if updates are lazy
    accelerated: bool

    @property
    def is_minibatch(self) -> bool:
        return self.batch_rows < self.whole_pass.rows

    @property
    def batch_cells(self) -> int:
        """The numbers that say what is in a batch: its row numbers, or its entries if X is sparse."""
        if not self.is_minibatch:
            return 1
        return self.batch_rows * (max(self.whole_pass.width, 1) if self.whole_pass.layout == "sparse" else 1)

    @property
    def _speeds(self) -> Speeds:
        return H100_SPEEDS if self.accelerated else CORE_SPEEDS

    def step_seconds(self, n_runs: int) -> float:
        """Return roughly how long one step of so many runs takes."""
        updates = n_runs * self.updated_parameters * self._speeds.update
        is_packed_by_the_host = self.is_minibatch and self.whole_pass.layout == "sparse" and not self.accelerated
        packing = 30 * self.batch_cells if is_packed_by_the_host else 0
        return 2 * self._product_seconds(self.batch_rows, n_runs) + 1e-9 * (self._speeds.step + updates + packing)

    def gains_from_mixing_seeds(self, n_runs: int, n_seeds: int) -> bool:
        """Return whether runs should step together though their seeds differ, so that each reads a batch of its own."""
        for_one_seed = self.step_seconds(-(-n_runs // n_seeds))
        if not self.accelerated:
            return for_one_seed < SECONDS_WORTH_SEPARATING_SEEDS
        reading_each_batch = 2 * n_runs * self._product_seconds(self.batch_rows, n_runs=0)
        return self.step_seconds(n_runs) + reading_each_batch < n_seeds * for_one_seed

    def share_left_after_splitting(self, n_runs: int, fewer: int) -> float:
        """Return the time of a step's products for `fewer` runs over that for `n_runs`. Both read the whole batch."""
        return self._product_seconds(1, fewer) / self._product_seconds(1, n_runs)

    def evaluation_seconds(self, n_runs: int) -> float:
        """Return roughly how long it takes to evaluate so many runs on all the rows."""
        return self._product_seconds(self.whole_pass.rows, n_runs)

    def copy_seconds(self, n_runs: int) -> float:
        """Return roughly how long it takes to copy the parameters of so many runs."""
        return 1e-9 * n_runs * self.parameters * self._speeds.copy

    def _product_seconds(self, n_rows: int, n_runs: int) -> float:
        speeds, width = self._speeds, max(self.whole_pass.width, 1)
        is_dense = self.whole_pass.layout == "dense"
        multiplication = speeds.dense_multiplication if is_dense else speeds.sparse_multiplication
        for_a_run = self.whole_pass.outputs * (speeds.logit + width * multiplication)
        return 1e-9 * n_rows * (width * speeds.cell + n_runs * for_a_run)
