from speedrun.infra.user_code.bytecode import iter_closure_variables


def test_closure_variables_exclude_a_variable_that_is_not_assigned_yet():
    def read_variables():
        return assigned, unassigned

    assigned = 1
    assert [(name, value) for name, value, _ in iter_closure_variables(read_variables)] == [("assigned", 1)]
    unassigned = 2
